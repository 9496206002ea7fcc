"""Checked input as row blocks, wherever the rows are kept."""
