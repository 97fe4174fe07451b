"""Parsing and static checking of the model notation. The text of a model is never executed as Python."""
