"""Numerical methods on NumPy arrays, each vectorized over many independent problems."""
