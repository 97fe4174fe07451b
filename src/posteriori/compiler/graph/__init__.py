"""Immutable expressions with named axes, their derivatives and their analyses."""

# Importing each module registers its operations.
from posteriori.compiler.graph import array_ops, elementwise, linalg  # noqa: F401
