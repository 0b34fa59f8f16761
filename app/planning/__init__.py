"""Predicts a run from a sample of its data: where tables go, and what cache and disk they need."""
