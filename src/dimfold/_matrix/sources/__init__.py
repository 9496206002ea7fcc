"""Matrices that are not held in memory: streams, their lazy views, scratch files and Dask."""
