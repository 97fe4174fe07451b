"""Deterministic integration by trapezoid grids and nested adaptive quadrature."""
