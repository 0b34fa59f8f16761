"""Frames in memory (Arrow, pandas, Polars and Ray Data), read as Arrow tables."""
