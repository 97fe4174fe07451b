"""Saving and loading posteriors, in the file format that docs/saved-format.md specifies."""
