"""General utilities: the thread pool, the progress bar, optional dependencies and array types."""
