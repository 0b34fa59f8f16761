"""Puts a config into the order of the checkpoint that it goes on from.

A model takes its dense columns, features and labels by position, and a checkpoint numbers its tables. A config names
them all, so the order in which it lists them must not matter once something has been trained.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..config import Config, TableConfig
from .resumable import labels_of


def in_stored_order(config: Config, stored: dict[str, Any]) -> Config:
    """Return the config with its names in the order of a checkpoint's `stored` settings, and new names last."""
    data = replace(config.data, dense=_ordered(config.data.dense, stored["data.dense"]))
    if (labels := _ordered(data.labels, labels_of(stored))) != data.labels:
        if labels[0] != data.labels[0]:
            logging.getLogger(__name__).info("The labels keep their stored order, so `score` is of %r.", labels[0])
        data = replace(data, label=labels)
    model = replace(config.model, options=_with_keys_ordered(config.model.options, stored["model.options"]))
    return replace(config, data=data, tables=_tables(config.tables, stored), model=model)


def _ordered(names: Iterable[str], stored: Iterable[str]) -> list[str]:
    places = {name: place for place, name in enumerate(stored)}
    return sorted(names, key=lambda name: places.get(name, len(places)))


def _tables(tables: dict[str, TableConfig], stored: dict[str, Any]) -> dict[str, TableConfig]:
    features: dict[str, Sequence[str]] = {name: stored[f"tables.{name}.features"] for name in stored["tables"]}
    # A table that was renamed, to start it anew, keeps its place in the model's input.
    new_names = {frozenset(table.features): name for name, table in tables.items() if name not in features}
    features = {
        name if name in tables else new_names.pop(frozenset(columns), name): columns
        for name, columns in features.items()
    }
    return {
        name: replace(tables[name], features=_ordered(tables[name].features, features.get(name, [])))
        for name in _ordered(tables, features)
    }


def _with_keys_ordered(value: Any, stored: Any) -> Any:
    """Return a model's options, with the keys of every mapping in their stored order. Lists keep their order.

    A user's model may go through a mapping of its options in order.
    """
    if isinstance(value, dict) and isinstance(stored, dict):
        return {key: _with_keys_ordered(value[key], stored.get(key)) for key in _ordered(value, stored)}
    if isinstance(value, list) and isinstance(stored, list) and len(value) == len(stored):
        return list(map(_with_keys_ordered, value, stored))
    return value
