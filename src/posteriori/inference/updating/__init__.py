"""Updates of a posterior with more rows: by merging sufficient statistics, by filtering, or by a refit."""
