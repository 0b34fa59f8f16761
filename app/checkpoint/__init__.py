"""What a run keeps in `run.dir`: saving, restoring and resharding."""
