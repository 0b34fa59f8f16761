"""`python -m app` is the `embank` command."""

from .cli import main

main()
