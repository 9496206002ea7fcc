"""File formats, each of which gives a source."""
