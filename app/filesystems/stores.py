"""Connects to a store, with what PyArrow's own clients lack."""

from typing import Any

from pyarrow import fs

S3_RETRIES = 10
"""How often a request to S3 is retried. The pauses double from 50 ms, and add up to 26 s."""


def connect(root: str) -> tuple[fs.FileSystem, str]:
    """Return the file system that a URI names, and the URI's path within it."""
    filesystem, path = fs.FileSystem.from_uri(root)
    if filesystem.type_name == "s3":
        _, (options,) = filesystem.__reduce__()  # A URI cannot choose the retries, and only this reveals its options.
        return _PatientS3(options), path
    if filesystem.type_name == "abfs":
        return _Azure(root), path
    return filesystem, path


class _PatientS3(fs.S3FileSystem):
    """An S3 file system that retries each request through a short outage, even after it has been pickled.

    PyArrow's own tries only three times. A refusal, as of wrong credentials or a missing bucket, is not retried.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(**options, retry_strategy=fs.AwsDefaultS3RetryStrategy(S3_RETRIES))
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return _PatientS3, (self._options,)


class _Azure(fs.SubTreeFileSystem):
    """A whole Azure account. It is pickled as its URI, since PyArrow's own forgets the URI's `credential_kind`."""

    def __init__(self, root: str) -> None:
        super().__init__("", fs.FileSystem.from_uri(root)[0])
        self._root = root

    def __reduce__(self) -> tuple[Any, ...]:
        return _Azure, (self._root,)

    def move(self, src: str, dest: str) -> None:
        """Copy a file within the server and delete the original. Only accounts with a hierarchical namespace rename."""
        self.copy_file(src, dest)
        self.delete_file(src)
