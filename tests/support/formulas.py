"""XXH64, AUC and log loss by their definitions, for the tests that must run without xxhash and scikit-learn."""

import functools
import struct

import numpy as np

MASK = 2**64 - 1
P1, P2, P3, P4, P5 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5


def _rotated(x, bits):
    x &= MASK
    return (x << bits | x >> 64 - bits) & MASK


def _mixed(state, word):
    return _rotated(state + word * P2, 31) * P1 & MASK


@functools.cache
def xxh64(data):
    stripes, words, state = len(data) // 32 * 32, len(data) // 8 * 8, P5
    if stripes:
        lanes = P1 + P2, P2, 0, -P1
        for stripe in struct.iter_unpack("<4Q", data[:stripes]):
            lanes = list(map(_mixed, lanes, stripe))
        state = sum(map(_rotated, lanes, (1, 7, 12, 18)))
        for lane in lanes:
            state = (state ^ _mixed(0, lane)) * P1 + P4
    state += len(data)
    for (word,) in struct.iter_unpack("<Q", data[stripes:words]):
        state = _rotated(state ^ _mixed(0, word), 27) * P1 + P4
    if len(rest := data[words:]) >= 4:
        state, rest = _rotated(state ^ int.from_bytes(rest[:4], "little") * P1, 23) * P2 + P3, rest[4:]
    for byte in rest:
        state = _rotated(state ^ byte * P5, 11) * P1
    state &= MASK
    state = (state ^ state >> 33) * P2 & MASK
    state = (state ^ state >> 29) * P3 & MASK
    return state ^ state >> 32


def roc_auc_score(labels, scores, sample_weight=None):
    """The chance that a positive sample scores above a negative one, with ties as half."""
    positive, scores = np.ravel(labels) == 1, np.ravel(scores)
    weights = np.ones(len(scores)) if sample_weight is None else np.ravel(sample_weight).astype(float)
    wins = (np.sign(scores[positive, None] - scores[~positive]).astype(float) + 1) / 2
    return np.average(wins, weights=np.outer(weights[positive], weights[~positive]))


def log_loss(labels, chances, sample_weight=None):
    chances = np.ravel(chances).astype(float)
    return np.average(-np.log(np.where(np.ravel(labels) == 1, chances, 1 - chances)), weights=sample_weight)
