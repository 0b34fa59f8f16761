"""Dense models: plain torch modules."""
