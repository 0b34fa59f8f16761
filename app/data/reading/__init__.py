"""From files to row groups of Arrow records. Files that are not Parquet are converted first."""
