"""What scores with an export in one process. Every export carries a copy of it."""
