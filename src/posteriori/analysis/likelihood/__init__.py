"""Maximum likelihood estimation, with random effects integrated out."""
