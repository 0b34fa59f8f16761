"""Builds the model that a config names, and tries it on a few samples."""

import importlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import extract_tb
from typing import Any

import torch
from torch import nn

from ..config import Config
from ..errors import InputError, ModelCodeError
from ..kernels.hashing import derive_seed
from .dcn_v2 import DCNv2
from .deepfm import DeepFM
from .dlrm import DLRM

_BUILT_IN: dict[str, type[nn.Module]] = {"dlrm": DLRM, "dcn_v2": DCNv2, "deepfm": DeepFM}
_TRIAL_SAMPLES = 3


def build_model(config: Config) -> nn.Module:
    """Build the dense model, and check it on a trial batch. Raises InputError, which names the model's fault.

    It seeds torch's generator and builds on the CPU, so that the first weights are the same for every device.
    """
    name, dense_dim, labels = config.model.name, config.dense_dim, len(config.data.labels)
    feature_dims = {feature.key: feature.table.dim for feature in config.features}
    model_class = _BUILT_IN.get(name) or _users_class(config)
    outputs = {"labels": labels} if name in _BUILT_IN else {}
    _check_options(name, model_class, config.model.options)
    torch.default_generator.manual_seed(derive_seed(config.run.seed, "model"))
    with _blaming(name, "could not be built from model.options", model_class):
        model = model_class(dense_dim, feature_dims, **config.model.options, **outputs)
    _try_out(name, model, dense_dim, feature_dims, labels)
    _check_state(name, model)
    return model.train()


def _try_out(name: str, model: nn.Module, dense_dim: int, feature_dims: dict[str, int], labels: int) -> None:
    """Run the model on zeros, and check its output's shape. This also gives lazy modules their shapes."""
    pooled = {key: torch.zeros(_TRIAL_SAMPLES, dim) for key, dim in feature_dims.items()}
    with _blaming(name, "failed on a trial batch", type(model)), torch.no_grad():
        logits = model.eval()(torch.zeros(_TRIAL_SAMPLES, dense_dim), pooled)
    shapes = [(_TRIAL_SAMPLES, labels), *([(_TRIAL_SAMPLES,)] if labels == 1 else [])]
    if not isinstance(logits, torch.Tensor) or logits.shape not in shapes:
        got = list(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise InputError(
            f"The model {name} returned {got} for {_TRIAL_SAMPLES} samples. "
            f"Return one logit for each sample and label: {list(shapes[-1])}."
        )


def _check_state(name: str, model: nn.Module) -> None:
    if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        raise InputError(f"The model {name} has parameters that are not float32. Convert them with .float().")
    if not all(isinstance(value, torch.Tensor) for value in model.state_dict().values()):
        raise InputError(f"The model {name} has state that is not a tensor, so it cannot be saved. Make it a buffer.")


def _users_class(config: Config) -> type[nn.Module]:
    name = config.model.name
    if config.model_class:
        with _blaming(name, "could not be loaded from its stored class"):
            return config.model_class.load()
    module_name, _, class_name = name.partition(":")
    if not module_name or not class_name:
        raise InputError(f"model.name is {name!r}. It must be {', '.join(_BUILT_IN)} or my_module:MyModel.")
    with _blaming(name, "could not be imported from the working directory"):
        model_class = getattr(importlib.import_module(module_name), class_name)
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise InputError(f"model.name is {name!r}, which is not a class. Name a subclass of torch.nn.Module.")
    return model_class


def _check_options(name: str, model_class: type[nn.Module], options: dict[str, Any]) -> None:
    signature = inspect.signature(model_class)
    if name in _BUILT_IN:  # `data.label` decides their last argument.
        signature = signature.replace(parameters=list(signature.parameters.values())[:-1])
    try:
        signature.bind(0, {}, **options)
    except TypeError as error:
        raise InputError(
            f"model.options do not fit {name}: {error}. It takes {', '.join(signature.parameters) or 'nothing'}; "
            "the first two must be dense_dim and feature_dims."
        ) from None


@contextmanager
def _blaming(name: str, what: str, model_class: type = object) -> Iterator[None]:
    """Turn any exception of the block into an InputError that names the model, and its line if that raised it."""
    try:
        yield
    except Exception as error:
        module, files = name.partition(":")[0].replace(".", "/"), source_files(model_class)
        frames = [
            x for x in extract_tb(error.__traceback__) if x.filename in files or x.filename.endswith(f"/{module}.py")
        ]
        cause = f"{type(error).__name__}: {error}"
        if frames and name not in _BUILT_IN:
            place = f"{frames[-1].filename}, line {frames[-1].lineno}"
            raise ModelCodeError(f"The model {name} {what} ({place}): {cause}.") from error
        raise InputError(f"The model {name} {what}: {cause}.") from None


def source_files(model_class: type) -> set[str]:
    """Return the files, or the notebook's cells, in which a class and its bases outside torch define their methods."""
    bases = [base for base in model_class.__mro__ if not base.__module__.startswith("torch.")]
    return {x.__code__.co_filename for base in bases for x in vars(base).values() if inspect.isfunction(x)}
