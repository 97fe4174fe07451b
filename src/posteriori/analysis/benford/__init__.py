"""Benford screening: Bayesian inference of how far the leading digits of amounts deviate from Benford's law."""
