"""`EmbeddingTables`: the sparse engine as a `torch.nn.Module`, for a training loop of the user's own."""
