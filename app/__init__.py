"""Embank trains recommendation models whose embedding tables are larger than memory."""

import importlib

if __name__ == "app":  # A checkout's folder was imported by its own name.
    importlib.import_module("embank.former_name").alias_as_app()
