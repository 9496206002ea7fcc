"""Sparse loadings: components and singular vectors with a chosen number of non-zeros."""
