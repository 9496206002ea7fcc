"""Singular values and eigenvalues of operators."""
