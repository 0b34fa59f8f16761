"""Writes an export from a run, or from an export and its deltas: `embank export` and `embank apply`."""

import itertools
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from ...storage.scratch import scratch_folder
from ...text.sizes import format_size
from ..output_places import check_folder_output
from ..runtime.scorer import require_whole
from ..staging import refuse_if_taken, staged
from ..trained import Trained
from .bundle import write_runtime, write_user_code
from .deltas import apply_deltas, check_follows
from .description import Description, Precision
from .from_checkpoint import Exporter, describe
from .names import IdNames

log = logging.getLogger(__name__)


def export(
    model: Trained,
    out: str,
    scratch: Path,
    dtype: Precision = "float32",
    since: int | None = None,
    data: Sequence[str] = (),
) -> Description:
    """Write a run's export, and return what it holds. With `data`, ids that are strings there stay strings."""
    if model.manifest is None:
        raise InputError(f"{model.location} is an export already. Give the run.dir that it was made from.")
    refuse_if_taken(out)
    check_folder_output(out, model, {"--data": data})
    model.find_user_model()

    def write(model: Trained) -> Description:
        assert model.manifest is not None
        description = describe(model.manifest, dtype, since)
        with staged(out, scratch) as folder, scratch_folder(scratch) as spare:
            config = replace(description.config, model_class=model.model_class())
            write_user_code(folder, config)
            write_runtime(folder, config)
            names = IdNames(config, description.tables, data, spare) if data else None
            return Exporter(model.archive, model.manifest, description, names).write(folder)

    description = model.while_pinned(write, scratch, since)
    _report(description, out)
    return description


def apply(locations: Sequence[str], out: str, scratch: Path) -> None:
    """Merge an export and its deltas, given oldest first, into a new export."""
    exports = list(map(Trained.find, locations))
    for given in exports:
        if given.manifest:
            raise InputError(f"{given.location} is a run. Give an export, then its deltas.")
        check_folder_output(out, given)
    require_whole(exports[0].description, locations[0])
    for base, delta in itertools.pairwise(exports):
        check_follows(base.description, delta.description, base.location, delta.location)
    refuse_if_taken(out)
    with ExitStack() as stack:
        local = [stack.enter_context(export.as_export(scratch)) for export in exports]
        description = apply_deltas(local, stack.enter_context(staged(out, scratch)))
    _report(description, out)


def _report(description: Description, out: str) -> None:
    size = format_size(sum(sum(table.file_bytes) for table in description.tables))
    what = f"the changes from step {description.base['step']} to" if description.base else "the model of step"
    log.info("Wrote %s %d to %s: %s of tables.", what, description.step, out, size)
