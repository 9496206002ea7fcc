"""The object API."""
