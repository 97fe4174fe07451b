"""Planning and running a fit, and the fitted posterior that the higher-level packages use."""
