"""After training: exports, and scoring from a run or an export."""
