"""Tells what a store's failure means. PyArrow gives most of them one type, so only their text differs."""

import os
import re

from ..text.uris import without_credentials

_BUSY = r"(5\d\d|408|429)"
_OUTAGE = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    rf"|AWS Error UNKNOWN \(HTTP status {_BUSY}\)"
    r"|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL)"
    rf"|Azure Error: (\[\w*\] {_BUSY}|\[\] \D)"  # Without a status, the connection failed.
)
_REFUSAL = re.compile(
    r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH)"
    r"|google::cloud::Status\((PERMISSION_DENIED|UNAUTHENTICATED)"
    r"|Azure Error: \[\w*\] 40[13]"
)


def is_outage(error: Exception) -> bool:
    """Return whether a store was out of reach, failing or too busy, so that the same call may work later."""
    return isinstance(error, ConnectionError | TimeoutError) or _OUTAGE.search(str(error)) is not None


def is_refusal(error: Exception) -> bool:
    """Return whether a store did not accept the credentials."""
    return _REFUSAL.search(str(error)) is not None


def cause_of(error: Exception) -> str:
    """Return what went wrong, in one line without credentials, for a message that names the path itself."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return without_credentials(str(error).strip().partition("\n")[0]).rstrip(".")
