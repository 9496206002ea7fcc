"""Products with a block of vectors: all that a solver sees of a matrix."""
