"""The Python functions that `embank` exports. The commands are thin callers of the same code."""
