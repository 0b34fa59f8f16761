"""`python -m app` is the `embank` command."""

from app.cli import main

main()
