"""From paths, globs, URIs and Delta logs to a list of files, and to whether one has changed."""
