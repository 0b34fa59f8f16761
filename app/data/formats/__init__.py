"""File formats, each read from its start as a stream of records."""
