"""Computation of posteriors and of queries on them, each with an error bound."""
