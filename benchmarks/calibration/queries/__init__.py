"""Check the error of every kind of query, on equivalent forms of stress-test models. See docs/calibration.md.

The reference values use NumPy and SciPy only. `problem`, `references`, `small_models` and `large_models` do not import
the library.
"""
