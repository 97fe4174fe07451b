"""Moments, probabilities, densities and quantiles, computed from weighted points and exact conditionals."""
