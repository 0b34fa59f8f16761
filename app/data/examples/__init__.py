"""The data sets of the demo and the tutorial."""
