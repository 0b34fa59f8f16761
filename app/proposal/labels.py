"""Decides which of a label's values are positive."""

import re
from collections import Counter

import numpy as np

from ..data.decoding.numbers import as_word
from ..errors import InputError
from .proposal import Proposal
from .values import Values

_NEGATIVE = r"^(<|-|non|un)|\b(no|not|none|under|below|low|less|neg|negative|bad|skip|fail)\b"


def propose_label(values: Values, threshold: float | None, proposal: Proposal) -> np.ndarray:
    """Add the label's settings to the proposal. Returns 1 for each positive sampled row, else 0."""
    name, data = values.name, proposal.tree["data"]
    words = Counter[str | None]()
    for value, count in values.counts.items():
        words[as_word(value)] += count
    is_worded = not len(values.numbers) and len(words) == 2 and threshold is None
    if values.lengths.max() > 1 or not (is_worded or len(values.numbers)):
        examples = ", ".join(f"{value!r:.30}" for value in list(values.counts)[:3]) or "nothing"
        held = f"lists of {examples}" if values.lengths.max() > 1 else examples
        needed = "0/1, -1/1, true/false, a number, or one of two words" if threshold is None else "a number"
        raise InputError(f"--label: {name!r} holds {held}. Each row must hold one value: {needed}.")
    if gaps := len(values.lengths) - (values.total if is_worded else len(values.numbers)):
        data["max_bad_rows"] = min(max(100, 100 * gaps), 10**6)
        proposal.notes["data", "max_bad_rows"] = f"{gaps:,} sampled row(s) have no {name!r}, and are skipped"
    label = np.zeros(len(values.lengths))
    if is_worded:
        positive = _positive_word(values, words, proposal)
        label[values.lengths > 0] = [as_word(text) == positive for text in values.texts]
    else:
        assert values.elements is not None
        label[values.lengths > 0] = values.elements >= _least_positive(values, threshold, proposal)
    return label


def _positive_word(values: Values, words: Counter[str | None], proposal: Proposal) -> str | None:
    """Guess the positive word, and add it to the proposal: the one that does not sound negative, or the rarer."""
    positive = min(words, key=lambda word: (bool(re.search(_NEGATIVE, (word or "").replace("_", " "))), words[word]))
    spelling = {as_word(value): value for value in reversed(values.counts)}
    proposal.tree["data"].setdefault("positive_label", {})[values.name] = spelling.pop(positive)
    proposal.notes["data", "positive_label"] = f"a guess: check it. The other word is {spelling.popitem()[1]!r:.80}"
    return positive


def _least_positive(values: Values, threshold: float | None, proposal: Proposal) -> float:
    """Return the least value of a numeric label that is positive. Add any threshold to the proposal."""
    numbers, distinct = values.numbers, np.unique(values.numbers)
    if threshold is None and not (set(distinct) <= {0, 1} or set(distinct) <= {-1, 1}):
        if len(distinct) == 1 or set(distinct) == {-1, 0, 1}:
            raise InputError(
                f"--label: {values.name!r} holds {distinct.tolist()}. Say which are positive with --threshold."
            )
        candidates = distinct[1:][:: len(distinct) // 200 + 1]
        threshold = float(min(candidates, key=lambda x: abs(np.mean(numbers >= x) - 0.5)))
        proposal.notes["data", "label_threshold"] = "a guess that halves the samples: check it"
    if threshold is None:
        return 1
    proposal.tree["data"].setdefault("label_threshold", {})[values.name] = threshold
    return threshold
