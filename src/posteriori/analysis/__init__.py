"""Analyses that are built on posteriors."""
