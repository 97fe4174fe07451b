"""Adaptive importance sampling with randomized quasi-Monte Carlo points."""
