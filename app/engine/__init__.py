"""The sparse engine, which the trainer and `EmbeddingTables` share: from a step's ids to vectors, and back."""
