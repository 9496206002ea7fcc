"""Random projection: the matrix R, made on the fly, and its products."""
