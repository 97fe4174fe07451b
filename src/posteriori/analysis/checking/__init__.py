"""Model checking: posterior predictive checks, leave-one-out cross-validation and power-scaling sensitivity."""
