"""Makes the choices of a config from a sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from app.config.data import MAX_VECTOR
from app.config.schema import MAX_TABLES
from app.errors import InputError
from app.proposal.roles import ID_WORDS, WEIGHT_WORDS, is_amount, reason_to_leave_out, transforms_for
from app.proposal.sample import Sample
from app.proposal.values import Values, has_decimal_commas, separator_in

_OWNER_WORDS = {"user", "uid", "customer", "member", "visitor", "device", "session"}
_LONGEST, _BUCKETS, _STEPS = 200, 32, 300
_WIDTHS = ((30_000, 16), (500_000, 32), (math.inf, 64))


@dataclass
class Proposal:
    tree: dict[str, Any]
    notes: dict[tuple[str, ...], str] = field(default_factory=dict)
    """Why, by key."""
    left_out: dict[str, str] = field(default_factory=dict)
    sampled: int = 0


def propose(sample: Sample, train: Sequence[str], evaluation: Sequence[str], threshold: float | None) -> Proposal:
    data: dict[str, Any] = {"train": _one_or_all(train)}
    if evaluation:
        data["eval"] = _one_or_all(evaluation)
    else:
        data["holdout"] = 0.1 if sample.rows_at_least < 10**6 else 0.01
    proposal = Proposal({"data": data, "tables": {}}, left_out=dict(sample.unreadable))
    proposal.notes["data", "holdout"] = "a seeded share to evaluate on; for later data, set eval in its place"
    if sample.data.columns:
        data["columns"] = sample.data.columns
        proposal.notes["data", "columns"] = "the files have no header"
    columns = _read(sample, proposal)
    data["label"] = _one_or_all(sample.data.labels)
    if unusable := [name for name in sample.data.labels if name not in columns]:
        raise InputError(f"--label: {unusable[0]!r} cannot be the label: {proposal.left_out[unusable[0]]}.")
    labels = {name: _label(columns.pop(name), threshold, proposal) for name in sample.data.labels}
    proposal.sampled = len(next(iter(labels.values())))
    for name, values in list(columns.items()):
        if reason := reason_to_leave_out(values, labels):
            proposal.left_out[name] = reason
            del columns[name]
    weights = _pair_weights(columns)
    ids = [values for values in columns.values() if not is_amount(values)]
    _add_dense([values for values in columns.values() if is_amount(values)], proposal)
    _add_tables(ids, weights, proposal)
    if not proposal.tree["tables"]:
        _add_buckets(columns, proposal)
    _add_training(sample.rows_at_least, proposal)
    return proposal


def _one_or_all(items: Sequence[str]) -> str | list[str]:
    return items[0] if len(items) == 1 else list(items)


def _read(sample: Sample, proposal: Proposal) -> dict[str, Values]:
    """Settles the decimal mark and the list separator, which hold for all columns."""
    data = proposal.tree["data"]
    columns = {name: Values(name, pieces) for name, pieces in sample.columns.items()}
    commas = {name: has_decimal_commas(values) if sample.delimiter else False for name, values in columns.items()}
    comma = sample.delimiter == ";" or any(commas.values())
    if comma and sample.delimiter != ";":
        data["decimal"] = ","
    for name in (name for name, sure in commas.items() if sure is None and not comma):
        proposal.left_out[name] = "its commas may mark decimals or thousands. If decimals, set data.decimal"
        del columns[name]
    marks = {name: separator_in(values) for name, values in columns.items() if commas[name] is False}
    if separator := max(filter(None, marks.values()), key=list(marks.values()).count, default=None):
        listed = ", ".join(repr(name) for name, mark in marks.items() if mark == separator)
        data["list_separator"] = separator
        proposal.notes["data", "list_separator"] = f"found in {listed:.200}"
    if not (separator or comma):
        return columns
    return {
        name: Values(name, sample.columns[name], separator, bool(comma and commas[name] is not False))
        for name in columns
    }


def _label(values: Values, threshold: float | None, proposal: Proposal) -> np.ndarray:
    name, numbers, data = values.name, values.numbers, proposal.tree["data"]
    if values.is_list or not len(numbers):
        examples = ", ".join(f"{value!r:.30}" for value in list(values.counts)[:3]) or "nothing"
        raise InputError(f"--label: {name!r} holds {examples}. It must hold 0/1, -1/1, true/false, yes/no or numbers.")
    if gaps := len(values.lengths) - len(numbers):
        data["max_bad_rows"] = min(max(100, 100 * gaps), 10**6)
        proposal.notes["data", "max_bad_rows"] = f"{gaps:,} sampled row(s) have no {name!r}, and are skipped"
    distinct = np.unique(numbers)
    if threshold is None and not (set(distinct) <= {0, 1} or set(distinct) <= {-1, 1}):
        if len(distinct) == 1 or set(distinct) == {-1, 0, 1}:
            raise InputError(f"--label: {name!r} holds {distinct.tolist()}. Say which are positive with --threshold.")
        candidates = distinct[1:][:: len(distinct) // 200 + 1]
        threshold = float(min(candidates, key=lambda x: abs(np.mean(numbers >= x) - 0.5)))
        proposal.notes["data", "label_threshold"] = "a guess that halves the samples: check it"
    if threshold is not None:
        data.setdefault("label_threshold", {})[name] = threshold
    assert values.elements is not None
    label = np.zeros(len(values.lengths))
    label[values.lengths > 0] = values.elements >= (1 if threshold is None else threshold)
    return label


def _pair_weights(columns: dict[str, Values]) -> dict[str, str]:
    """Takes out the lists of amounts that run beside a list of ids. Returns their names, by the ids'."""
    lists = [values for values in columns.values() if values.is_list]
    pairs: dict[str, str] = {}
    for amounts in filter(_may_be_weights, lists):
        free = (values for values in lists if not is_amount(values) and values.name not in pairs)
        if beside := [values for values in free if np.array_equal(values.lengths, amounts.lengths)]:
            ids = max(beside, key=lambda values: len(values.words & amounts.words))
            pairs[ids.name] = columns.pop(amounts.name).name
    return pairs


def _may_be_weights(values: Values) -> bool:
    """Lists of one length are vectors, unless their name says otherwise."""
    if not is_amount(values) or len(values.numbers) != values.lengths.sum() or values.numbers.min() < 0:
        return False
    return len(values.widths) > 1 or bool(values.words & WEIGHT_WORDS)


def _add_dense(amounts: list[Values], proposal: Proposal) -> None:
    data = proposal.tree["data"]
    for values in amounts:
        if len(values.widths) > 1 or values.widths[0] > MAX_VECTOR:
            proposal.left_out[values.name] = "its lists of numbers are neither vectors of one length nor weights"
            continue
        data.setdefault("dense", []).append(values.name)
        if transforms := transforms_for(values):
            data.setdefault("transforms", {})[values.name] = _one_or_all(transforms)
            span = f"from {values.numbers.min():.4g} to {values.numbers.max():.4g}"
            tail = ", with a long tail" if "log1p" in transforms else ""
            proposal.notes["data", "transforms", values.name] = span + tail


def _same_things(values: Values, others: list[Values]) -> Values | None:
    """Small integers overlap by chance, so they need a likely name too."""

    def stem(column: Values) -> set[str]:
        return {word for word in column.words - {"id", "key", "code"} if len(word) > 2}

    def likeness(other: Values) -> float:
        named = bool(stem(other)) and stem(other) <= stem(values)
        plausible = named or (values.is_list and not other.words & _OWNER_WORDS)
        if not plausible or min(len(values.counts), len(other.counts)) < 20:
            return 0
        overlap = values.overlap(other)
        if named:
            return 1 + overlap if overlap > 0.3 else 0
        return overlap if overlap > 0.5 else 0

    score, best = max(((likeness(other), i) for i, other in enumerate(others)), default=(0, 0))
    return others[best] if score else None


def _add_tables(ids: list[Values], weights: dict[str, str], proposal: Proposal) -> None:
    shared: dict[Values, list[Values]] = {}
    for values in sorted(ids, key=lambda values: (values.is_list, len(values.words))):
        owner = _same_things(values, [other for other in shared if not other.is_list])
        if owner is None and len(shared) == MAX_TABLES:
            proposal.left_out[values.name] = f"a config has at most {MAX_TABLES:,} tables"
        else:
            shared.setdefault(owner or values, []).append(values)
    for first in filter(shared.__contains__, ids):
        proposal.tree["tables"][first.name], proposal.notes["tables", first.name] = _table(shared[first], weights)


def _table(members: list[Values], weights: dict[str, str]) -> tuple[dict[str, Any], str]:
    """Its settings, and the reason for them."""
    distinct = len(set().union(*(values.counts for values in members)))
    table: dict[str, Any] = {"dim": next(dim for most, dim in _WIDTHS if distinct <= most)}
    table["features"] = [values.name for values in members]
    if own := {name: weights[name] for name in table["features"] if name in weights}:
        table["weights"] = own
    if any(values.is_list for values in members):
        table["pooling"] = "mean"
    if max(values.lengths.max() for values in members) > _LONGEST:
        table["last"] = _LONGEST
    note = f"{distinct:,} distinct in the sample"
    if len(members) > 1:
        note += "; these columns hold the same ids"
    if len(members[0].numbers) and not members[0].words & ID_WORDS:
        note += "; taken for ids, not amounts"
    return table, note


def _add_buckets(columns: dict[str, Values], proposal: Proposal) -> None:
    for name in [name for name in proposal.tree["data"].get("dense", []) if not columns[name].is_list][:_BUCKETS]:
        proposal.tree["tables"][name] = {"dim": 16, "features": [name], "buckets": _BUCKETS}
        proposal.notes["tables", name] = "there are no ids, so its quantiles stand in"
    if not proposal.tree["tables"]:
        reasons = "".join(f" {name!r}: {reason}." for name, reason in list(proposal.left_out.items())[:10])
        raise InputError(f"No column can feed a table.{reasons} Add columns of ids or numbers.")


def _add_training(rows: int, proposal: Proposal) -> None:
    batch_size = int(np.clip(2 ** round(math.log2(max(rows / _STEPS, 1))), 32, 2048))
    if batch_size < 2048:
        widest = max(table["dim"] for table in proposal.tree["tables"].values())
        proposal.tree["model"] = {"options": {"bottom": [2 * widest, widest], "top": [64, 32]}}
        proposal.notes["model", "options"] = "small, like the data"
    proposal.tree["train"] = {"batch_size": batch_size}
