"""The inference problem: latent variables, log density terms and constraints, with no data values."""
