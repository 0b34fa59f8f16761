"""Moving tables to and from TorchRec."""
