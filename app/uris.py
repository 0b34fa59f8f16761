"""Locations as text: a local path, or a URI that may carry credentials and options."""

import re

# A secret key may hold a slash that nobody escaped. After a colon, digits and a slash are a port and a path instead.
_USER = re.compile(r"://(?:[^/\s]*|[^/\s:@]+:(?!\d*/)[^\s@]*)@")
_QUERY = re.compile(r'(://[^\s?"]*)\?[^\s"]*[^\s".,:;]')


def is_uri(location: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", location) is not None


def without_credentials(text: str) -> str:
    """Drops the user, the password and the query from any URI in the text."""
    return _QUERY.sub(r"\1", _USER.sub("://", text))


def join(location: str, name: str) -> str:
    """A URI's options stay at its end."""
    base, mark, options = location.partition("?") if is_uri(location) else (location, "", "")
    return f"{base.rstrip('/')}/{name}{mark}{options}"


def last_part(location: str) -> str:
    return (location.partition("?")[0] if is_uri(location) else location).rstrip("/").rpartition("/")[2]
