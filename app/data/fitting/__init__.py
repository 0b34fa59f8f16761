"""What a run learns from a sample of its data: the shapes of cells, moments and quantiles."""
