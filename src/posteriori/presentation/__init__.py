"""Presentation of results: each becomes a format-neutral `Description`, rendered as text, JSON, CSV or HTML."""
