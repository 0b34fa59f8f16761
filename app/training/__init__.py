"""The pipeline, the step and evaluation, on one rank."""
