"""The hashes that ids, checksums, partitions, shuffles and first values are made from. None may ever change."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from .jit import kernel

PARTITIONS = 1024
U64 = np.uint64
GOLDEN = U64(0x9E3779B97F4A7C15)
MIX_FIRST, MIX_SECOND = U64(0xBF58476D1CE4E5B9), U64(0x94D049BB133111EB)
_P1, _P2, _P3 = U64(0x9E3779B185EBCA87), U64(0xC2B2AE3D27D4EB4F), U64(0x165667B19E3779F9)
_P4, _P5 = U64(0x85EBCA77C2B2AE63), U64(0x27D4EB2F165667C5)


@kernel
def mix(x: np.uint64) -> np.uint64:
    """Apply SplitMix64's finaliser, a bijection that spreads every input bit over the output."""
    x = (x ^ (x >> U64(30))) * MIX_FIRST
    x = (x ^ (x >> U64(27))) * MIX_SECOND
    return x ^ (x >> U64(31))


@kernel
def hash_key(table: int, row_id: int) -> np.uint64:
    """Return the 64-bit hash of a row's key: its table's number and its id."""
    return mix(U64(row_id) + U64(table) * GOLDEN)


def _unaligned_load(word: Any) -> Any:
    """Make an intrinsic that loads an integer of type `word` from any offset in an array of bytes."""

    def typing(_context: Any, data: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first = context.make_array(signature.args[0])(context, builder, arguments[0]).data
            pointer = context.get_value_type(word).as_pointer()
            return builder.load(builder.bitcast(builder.gep(first, [arguments[1]]), pointer), align=1)

        return word(data, types.intp), emit

    return intrinsic(typing)


_load64, _load32 = _unaligned_load(types.uint64), _unaligned_load(types.uint32)


@kernel
def _rotate(x: np.uint64, bits: np.uint64) -> np.uint64:
    return (x << bits) | (x >> (U64(64) - bits))


@kernel
def _absorb(lane: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate(lane + word * _P2, U64(31)) * _P1


@kernel
def xxh64(data: np.ndarray, start: int, stop: int) -> np.uint64:
    """Return the XXH64, with seed 0, of `data[start:stop]`.

    This is a kernel because the xxhash library takes a Python call for each value.
    """
    at, zero, digest = start, U64(0), _P5
    if stop - start >= 32:
        a, b, c, d = _P1 + _P2, _P2, zero, zero - _P1
        while stop - at >= 32:
            a, b = _absorb(a, _load64(data, at)), _absorb(b, _load64(data, at + 8))
            c, d = _absorb(c, _load64(data, at + 16)), _absorb(d, _load64(data, at + 24))
            at += 32
        digest = _rotate(a, U64(1)) + _rotate(b, U64(7)) + _rotate(c, U64(12)) + _rotate(d, U64(18))
        for lane in (a, b, c, d):
            digest = (digest ^ _absorb(zero, lane)) * _P1 + _P4
    digest += U64(stop - start)
    while stop - at >= 8:
        digest = _rotate(digest ^ _absorb(zero, _load64(data, at)), U64(27)) * _P1 + _P4
        at += 8
    if stop - at >= 4:
        digest = _rotate(digest ^ (U64(_load32(data, at)) * _P1), U64(23)) * _P2 + _P3
        at += 4
    while at < stop:
        digest = _rotate(digest ^ (U64(data[at]) * _P5), U64(11)) * _P1
        at += 1
    digest = (digest ^ (digest >> U64(33))) * _P2
    digest = (digest ^ (digest >> U64(29))) * _P3
    return digest ^ (digest >> U64(32))


def derive_seed(*parts: int | str) -> int:
    """Return an independent 64-bit seed for one purpose, as in `derive_seed(seed, "epoch", 3)`.

    The seed is the XXH64 of the parts joined by slashes.
    """
    text = bytearray("/".join(map(str, parts)).encode())
    return int(xxh64(np.frombuffer(text, np.uint8), 0, len(text)))


@kernel
def draws(seed: np.uint64, first: int, count: int) -> np.ndarray:
    """Return `count` numbers of the SplitMix64 stream of `seed`, from its number `first` on."""
    numbers = np.empty(count, np.uint64)
    for i in range(count):
        numbers[i] = mix(seed + U64(first + i) * GOLDEN)
    return numbers


def permutation(count: int, seed: int) -> np.ndarray:
    """Return a shuffle of `range(count)`. Unlike those of NumPy's generators, it is the same in every release."""
    return np.argsort(draws(U64(seed), 0, count))


@kernel
def partition_of(row_id: int) -> np.int64:
    """Return the virtual partition that an id hashes to. Row-wise shards own ranges of partitions."""
    return np.int64(mix(U64(row_id)) % U64(PARTITIONS))


@kernel
def _partitions_of(ids: np.ndarray) -> np.ndarray:
    partitions = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        partitions[i] = partition_of(ids[i])
    return partitions


def partitions_of(ids: np.ndarray) -> np.ndarray:
    """Return the virtual partition that each id hashes to."""
    return _partitions_of(np.require(ids, requirements=["C", "A", "W"]))
