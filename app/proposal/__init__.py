"""`embank init`: proposes a config from a sample of the data."""
