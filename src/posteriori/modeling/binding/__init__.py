"""Bind the columns of a table to the data leaves of a model's graph."""
