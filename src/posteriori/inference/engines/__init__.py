"""Inference engines, which turn a target density into weighted points with an error estimate, or report a failure."""
