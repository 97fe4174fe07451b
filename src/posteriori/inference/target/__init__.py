"""The log density of a problem in unconstrained coordinates, as the engines evaluate it."""
