"""Evaluation of graphs: a NumPy interpreter that switches to machine code when compiling is cheaper."""
