"""Estimates how popular a table's ids are, those that a sample missed included.

The sample is cut into blocks, and each id is counted once for each block that has it, so that a burst of one user's
rows does not pass for popularity. The rare ids are taken to follow a power law that ends at some least popular id.
"""

import functools
import math

import numpy as np

RATES = np.logspace(-9, 1, 321)
"""Uses of an id per block."""
_EXPONENTS = np.concatenate([np.arange(0, 1.5, 0.02), [1.7, 2, 2.5, 3, 5, 10]])
_RARE = 8
_MOST_EVIDENCE = 20_000  # Real ids follow no law exactly, so more of them than this add no certainty.
_PLAUSIBLE = 1.0  # In log likelihood, below the best.


@functools.cache
def _laws(blocks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tabulate the candidate power laws for a sample of this many blocks.

    Returns each law's relative number of ids, [exponent, rate]; the chance that an id is in exactly 1, 2... of the
    blocks, [rate, count]; and the ids expected to have each such count, [exponent, least rate, count].
    """
    counts, present = np.arange(1, min(_RARE, blocks) + 1), -np.expm1(-RATES)[:, None]
    chances = [math.comb(blocks, k) for k in counts.tolist()] * present**counts * (1 - present) ** (blocks - counts)
    ids = RATES ** -_EXPONENTS[:, None]
    return ids, chances, np.cumsum((ids[:, :, None] * chances)[:, ::-1], axis=1)[:, ::-1]


def fit_popularity(seen: np.ndarray, most_rows: float) -> np.ndarray:
    """Estimate how many ids have each of `RATES`, given that `seen[k]` ids were in exactly `k` of the blocks.

    `most_rows` is the table's size, or infinity. Laws that would need more ids are ruled out.
    """
    blocks = len(seen) - 1
    laws, chances, expected = _laws(blocks)
    rare, rows = seen[1 : chances.shape[1] + 1], np.zeros(len(RATES))
    common = np.arange(len(rare) + 1, blocks + 1)
    np.add.at(rows, np.searchsorted(RATES, -np.log1p(-common / (blocks + 0.5))), seen[common])
    if not rare.any():
        return rows
    tail = laws * (chances.sum(axis=1) + np.exp(-RATES * blocks))
    scales = rare.sum() / expected.sum(axis=2)
    totals = scales * np.cumsum(tail[:, ::-1], axis=1)[:, ::-1]
    evidence = rare * min(1, _MOST_EVIDENCE / rare.sum())
    likelihood = np.log(expected / expected.sum(axis=2, keepdims=True) + 1e-300) @ evidence
    likelihood[totals > max(most_rows - rows.sum(), totals.min())] = -np.inf
    # Of the laws that fit, the one with the most ids, since a sample cannot see where a long tail ends.
    best = np.where(likelihood >= likelihood.max() - _PLAUSIBLE, totals, 0).argmax()
    exponent, least = np.unravel_index(best, totals.shape)
    rows[least:] += scales[exponent, least] * tail[exponent, least:]
    return rows


def fewest_ids(seen: np.ndarray, times_the_sample: float) -> float:
    """Return Chao's lower bound on the distinct ids in data that is `times_the_sample` as large as the sample."""
    once, twice = np.append(seen, 0)[1:3].astype(float)
    if times_the_sample <= 1 or once < 2:
        return seen.sum() * min(times_the_sample, 1)
    unseen = once * (once - 1) / (2 * (twice + 1))
    return seen.sum() - unseen * math.expm1(-(times_the_sample - 1) * once / unseen)
