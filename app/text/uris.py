"""Locations as text: a local path, or a URI that may carry credentials and options."""

import re
from urllib.parse import unquote

# A secret key may hold a slash that nobody escaped. After a colon, digits and a slash are a port and a path instead.
_USER = re.compile(r"://(?:[^/\s]*|[^/\s:@]+:(?!\d*/)[^\s@]*)@")
_QUERY = re.compile(r'(://[^\s?"]*)\?[^\s"]*[^\s".,:;]')
_STORES = ("s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs")
# Those of `pyarrow.fs` that say where a store is, or how to talk to it.
_PUBLIC_OPTIONS = (
    *("endpoint_override", "scheme", "region", "location", "project_id", "retry_limit_seconds", "user"),
    *("allow_bucket_creation", "tls_ca_file_path", "tls_ca_dir_path", "tls_verify_certificates"),
    *("blob_storage_authority", "dfs_storage_authority", "enable_tls", "credential_kind"),
)


def is_uri(location: str) -> bool:
    """Return whether a location starts with a scheme, as `s3://bucket/key` and `file:///data` do."""
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", location) is not None


def without_credentials(text: str) -> str:
    """Drop the user, the password and the query from every URI in the text."""
    return _QUERY.sub(r"\1", _USER.sub("://", text))


def without_secrets(uri: str) -> str:
    """Drop a URI's credentials, but keep the options that say where its store is, such as `endpoint_override`."""
    scheme, _, rest = without_credentials(uri).partition("://")
    if scheme not in _STORES:
        return f"{scheme}://{rest}"
    # A name without a password is Azure's container, HDFS's user or GCS's "anonymous". In S3, it is a key's id.
    name = re.match(r"\w+://([^/:@?]+@)", uri) if scheme != "s3" else None
    options = "&".join(f"{key}={value}" for key, value in _options(uri).items() if _is_public(key, value))
    return f"{scheme}://{name[1] if name else ''}{rest}{options and '?'}{options}"


def _options(uri: str) -> dict[str, str]:
    return dict(option.split("=", 1) for option in uri.partition("?")[2].split("&") if "=" in option)


def _is_public(key: str, value: str) -> bool:
    return key in _PUBLIC_OPTIONS and not re.search(r"[@?]", unquote(value))


def endpoint_of(location: str) -> str | None:
    """Return a URI's `endpoint_override`, or None if it has none."""
    endpoint = _options(location).get("endpoint_override") if is_uri(location) else None
    return endpoint and unquote(endpoint)


def with_user_of(location: str, other: str) -> str:
    """Return `location` with the user and password of `other`, if it has none and both name the same endpoint."""
    user = _USER.search(other)
    if not user or not endpoint_of(location) or endpoint_of(location) != endpoint_of(other) or _USER.search(location):
        return location
    return location.replace("://", user[0], 1)


def join(location: str, name: str) -> str:
    """Append a name to a path or URI. A URI's options stay at its end."""
    base, mark, options = location.partition("?") if is_uri(location) else (location, "", "")
    return f"{base.rstrip('/')}/{name}{mark}{options}"


def shared_parts(first: list[str], second: list[str]) -> int:
    """Return how many parts two paths begin with alike."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def last_part(location: str) -> str:
    """Return the name of the file or folder that a path or URI ends in, without the URI's options."""
    return (location.partition("?")[0] if is_uri(location) else location).rstrip("/").rpartition("/")[2]
