"""Compiled code, threads and memory. This layer knows nothing of the others."""
