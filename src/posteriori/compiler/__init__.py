"""Expression graphs, their derivatives and analyses, and their evaluation by NumPy or machine code."""
