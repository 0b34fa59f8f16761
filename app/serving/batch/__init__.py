"""Scoring whole files: `embank eval` and `embank predict`."""
