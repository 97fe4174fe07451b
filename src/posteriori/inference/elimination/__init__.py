"""Exact variable elimination, which reduces a problem to a smaller one on which every engine can run."""

# Importing each module registers its rules.
from posteriori.inference.elimination import conjugate, discrete, linear_gaussian, state_space  # noqa: F401
