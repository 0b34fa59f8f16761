"""Embank trains recommendation models whose embedding tables are larger than memory."""
