"""Installed beside `embank`, so that `python -m app` and `import app` keep working."""

if __name__ == "__main__":
    from embank.cli import main

    main()
else:
    from embank.former_name import alias_as_app

    alias_as_app()
