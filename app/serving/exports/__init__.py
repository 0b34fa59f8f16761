"""An export's files: writing, merging and checking them."""
