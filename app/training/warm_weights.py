"""Decides which dense weights a warm start cannot take over.

A weight's shape may still fit after one input was swapped for another, yet its numbers belong to the old inputs.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from ..checkpoint.archive import Archive
from ..checkpoint.folder import Folder
from ..checkpoint.manifest import Manifest
from ..checkpoint.resumable import labels_of
from ..checkpoint.warm_start import WarmStart
from ..config import Config
from ..errors import InputError
from ..models.build import build_model
from .dense import load_model

_EXTRA = "one more input"
_TRIAL_SAMPLES = 8

Names = list[tuple[str, int]]
"""The names of the model's inputs or outputs, in order, each with its width."""

log = logging.getLogger(__name__)


def weights_to_start_anew(model: nn.Module, config: Config, warm: WarmStart) -> list[str]:
    """Return the state dict keys that cannot be taken from the warm start, and warn of them.

    The other weights are loaded into `model`. `config` must be in the checkpoint's stored order.
    """
    finders = {"data.dense": _tied_to_dense, "the features": _tied_to_features, "data.label": _tied_to_labels}
    now, then, tied = _names_in_config(config), _names_in_checkpoint(warm.manifest), set[str]()
    for (what, find), new, old in zip(finders.items(), now, then, strict=True):
        if new != old:
            found = find(model, config)
            tied |= found
            ending = "" if found else " No dense weight shows that it depends on them, so all that fit are kept."
            log.warning("This run changes %s: %s.%s", what, _change(new, old), ending)
    source = Archive(Folder(warm.location))
    with source.explaining_damage():
        _, anew = load_model(model, source.read_whole(warm.manifest.dense), strict=False, anew=tied)
    if anew:
        log.warning("These dense weights are new or no longer fit, so they start anew: %s.", ", ".join(anew))
    return anew


def _names_in_config(config: Config) -> tuple[Names, Names, Names]:
    """Return the dense columns, the features and the labels."""
    dense = [(name, config.fitted.widths.get(name, 1)) for name in config.data.dense]
    features = [(feature.key, feature.table.dim) for feature in config.features]
    return dense, features, [(name, 1) for name in config.data.labels]


def _names_in_checkpoint(manifest: Manifest) -> tuple[Names, Names, Names]:
    settings = manifest.settings
    dense = [(name, manifest.fitted.widths.get(name, 1)) for name in settings["data.dense"]]
    pairs = [(column, table) for table in settings["tables"] for column in settings[f"tables.{table}.features"]]
    uses = Counter(column for column, _ in pairs)
    features = [
        (column if uses[column] == 1 else f"{column}@{table}", settings[f"tables.{table}.dim"])
        for column, table in pairs
    ]
    return dense, features, [(name, 1) for name in labels_of(settings)]


def _change(new: Names, old: Names) -> str:
    """Describe how a list of names has changed, as in "it adds 'age' and drops 'city'"."""

    def only(these: Names, others: Names) -> str:
        return ", ".join(repr(name) for name, width in these if (name, width) not in others)

    parts = {"adds": only(new, old), "drops": only(old, new)}
    return "it " + (" and ".join(f"{verb} {names}" for verb, names in parts.items() if names) or "moves some")


def _tied_to_dense(model: nn.Module, config: Config) -> set[str]:
    """Return the weights that depend on which dense columns there are."""
    return _reshaped_in(model, replace(config, data=replace(config.data, dense=[*config.data.dense, _EXTRA])))


def _tied_to_features(model: nn.Module, config: Config) -> set[str]:
    """Return the weights that depend on which features there are."""
    narrowest = min(config.tables.values(), key=lambda table: table.dim)  # If any is projected, this one is.
    extra = {_EXTRA: replace(narrowest, features=[_EXTRA], weights={})}
    return _reshaped_in(model, replace(config, tables=config.tables | extra))


def _reshaped_in(model: nn.Module, wider: Config) -> set[str]:
    """Return the weights whose shape differs in the `wider` model, and those of any list of layers that grows."""
    try:
        other = build_model(wider).state_dict()
    except InputError:  # The model is written for exactly these inputs.
        return set()
    own = model.state_dict()
    grown = set(_without_numbers(other.keys() - own.keys()))
    return {
        name
        for name, pattern in zip(own, _without_numbers(own), strict=True)
        if pattern in grown or name not in other or other[name].shape != own[name].shape
    }


def _without_numbers(names: Iterable[str]) -> list[str]:
    return [re.sub(r"\.\d+\b", ".N", name) for name in names]


def _tied_to_labels(model: nn.Module, config: Config) -> set[str]:
    """Return the weights in which some number serves one label and not another. A single label has none."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if len(config.data.labels) == 1 or not trained:
        return set()
    pooled = {feature.key: torch.rand(_TRIAL_SAMPLES, feature.table.dim) for feature in config.features}
    logits = model.eval()(torch.rand(_TRIAL_SAMPLES, config.dense_dim), pooled)
    first, *others = (
        torch.autograd.grad(own, list(trained.values()), retain_graph=True, materialize_grads=True)
        for own in logits.sum(dim=0)
    )
    return {
        name
        for gradients in others
        for name, one, other in zip(trained, first, gradients, strict=True)
        if not torch.equal(one == 0, other == 0)
    }
