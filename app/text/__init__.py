"""Text that people write or read: encodings, sizes, URIs and printed tables."""
