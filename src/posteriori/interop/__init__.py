"""Export to ArviZ, and pickling for transfer between processes. Each module is imported on first use."""
