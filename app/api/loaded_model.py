"""What `embank.load` returns. Its methods import what they need, so that importing it changes nothing."""

import functools
import weakref
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..data.in_memory.libraries import FRAME_KINDS, frame_kind
from ..errors import InputError
from ..text.uris import without_credentials
from .frames import is_frame
from .process_state import leaving_process_unchanged

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from ..serving.runtime.scorer import Scorer
    from ..serving.trained import Trained


class LoadedModel:
    """A trained model that is open for reading. `embank.load` makes one, and any thread may use it.

    Rows are read from disk as they are asked for. Memory holds 12 bytes for each row of the files that were used.

    Attributes:
        step: The step that the model was trained to.
        dims: Each table's width, by its name.

    Example:
        >>> with embank.load("runs/shop") as model:
        ...     vectors = model.rows("item", [7, "sku-9"])
    """

    def __init__(self, model: "Trained", scratch: Path) -> None:
        from ..serving.rows_by_id import RowsById
        from ..serving.runtime.scorer import require_whole

        require_whole(model.description, model.location)
        with ExitStack() as stack:
            folder, description = model.while_pinned(lambda x: stack.enter_context(x.as_export(scratch)), scratch)
            self._model, self._folder, self._scratch = model, folder, scratch
            self._rows = RowsById(folder, description)
            self.step: int = description.step
            self.dims: dict[str, int] = {table.name: table.dim for table in description.tables}
            # Numba imports more at its first call. That is done here, so that `rows` need not guard the process.
            self._rows.find(description.tables[0].name, ["0"])
            self._release = weakref.finalize(self, stack.pop_all().close)

    def rows(self, table: str, ids: Any) -> "np.ndarray":
        """Return the ids' vectors, as float32 [ids, dim] in their order. An id that has no row gives zeros.

        Args:
            table: A name in the config's `tables`.
            ids: A list, array, series or tensor of integers or strings, as the training data had them. In a table
                with `buckets`, an id is a bucket's number.

        Example:
            >>> model.rows("item", [7, "sku-9"]).shape
            (2, 64)
        """
        self._require_open()
        return self._rows.find(table, ids)[0]

    def has_rows(self, table: str, ids: Any) -> "np.ndarray":
        """Return whether each id has a row, as bool [ids]. The arguments are those of `rows`.

        Example:
            >>> model.has_rows("item", [7, "never-seen"])
            array([ True, False])
        """
        self._require_open()
        return self._rows.find(table, ids)[1]

    def predict(self, frame: Any) -> "pa.Table":
        """Return the table that `embank.predict` would, without opening the model again or writing the frame.

        Args:
            frame: An Arrow table or dataset, a pandas or Polars frame, or a `ray.data.Dataset`.

        Example:
            >>> model.predict(frame)["score"]
        """
        self._require_open()
        if not is_frame(frame):
            raise InputError(f"frame is of type {type(frame).__name__}. Give {FRAME_KINDS}, or call embank.predict.")
        with leaving_process_unchanged():
            import pyarrow as pa

            from ..data.decoding.decoder import Decoder
            from ..data.in_memory.sources import read_frame
            from ..storage.scratch import scratch_folder

            self._model.find_user_model()
            columns = [column.name for column in Decoder(self._scorer.config, "score").columns]
            with scratch_folder(self._scratch) if frame_kind(frame) == "ray" else nullcontext(self._scratch) as spare:
                return self._scorer.predict(pa.concat_tables(read_frame(frame, spare, columns)))

    def close(self) -> None:
        """Delete the temporary files, if there are any. The model cannot be used afterwards."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LoadedModel({without_credentials(self._model.location)!r}, step={self.step}, dims={self.dims})"

    @functools.cached_property
    def _scorer(self) -> "Scorer":
        """Build the dense model, which runs the user's code. Reading rows does not need it."""
        from ..serving.runtime.scorer import Scorer

        return Scorer(self._folder)

    def _require_open(self) -> None:
        if not self._release.alive:
            raise InputError("The model is closed. Open it again with embank.load.")
