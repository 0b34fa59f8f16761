"""The `storage` section: where rows lie, and how many are cached."""

from dataclasses import dataclass
from typing import Literal

from ..errors import InputError
from ..text.uris import is_uri
from .fields import Location, Size, setting


@dataclass(frozen=True)
class StorageConfig:
    """The `storage` section: the caches, the SSD tier and prefetching."""

    dir: Location | None = setting(
        "A path for scratch on each node's SSD. Default: `run.dir`, or `/var/tmp` if that is a URI.", None
    )
    cache_size: Size | None = setting(
        "Rows in memory, per shard. Default: a third of the device's free memory, shared among its workers.",
        None,
        least=1,
    )
    host_cache_size: Size | None = setting(
        "A second cache in host memory, per shard. Default: none on the CPU; beside a GPU, a third of the host's free "
        "memory, shared among its workers.",
        None,
        least=0,
    )
    bulk_init_chunk_size: Size = setting(
        "0 makes a row on first use. A size writes tables with `rows` out first, this much at a time.", 0, least=0
    )
    lookahead: int = setting("Steps whose rows are prefetched while one trains.", 4, least=0, most=1000)
    index: Literal["auto", "host", "device"] = setting(
        "What deduplicates ids and finds their rows in the cache. `auto` is `device` on a GPU, for rows of 64 bytes or "
        "more. It changes no bit.",
        "auto",
    )
    check_fit: bool = setting("Refuse a run that a sample of its data shows to be too large for its machines.", True)

    def __post_init__(self) -> None:
        if self.dir is not None and is_uri(self.dir):
            raise InputError("storage.dir is a URI. Give a path on each node's own SSD.")
