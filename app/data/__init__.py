"""Arrow datasets, read as ordered steps of jagged batches."""
