"""Rows on SSD: layout, segments, index, direct I/O and compaction."""
