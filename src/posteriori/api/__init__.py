"""The public classes. Each is a facade that adds printing, plotting and pickling to a core result.

`Posterior` and `Groups` wrap their core object, whose class varies with how it was fitted or updated. The other
facades subclass theirs. Code that only some programs need is imported on first use.
"""
