"""An export with more numbers than an int32 can count."""

import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from app.checkpoint.archive import Archive
from app.checkpoint.folder import Folder
from app.checkpoint.manifest import Layer
from app.checkpoint.rowfile import encode_rows
from app.serving.runtime.scorer import Scorer
from app.storage.layout import PRETRAINED, RowLayout
from app.storage.segment import checksums
from tests.support.clicks import write
from tests.support.ranks import train

DIM, FILE_ROWS = 4096, 4096
ROWS = 2**31 // DIM + FILE_ROWS


def halves(ids):
    """The number in each half of an id's row. float16 holds both, and int8 a row's least and greatest."""
    return np.stack([ids % 1024 / 2**15, -(ids // 1024) / 2**14], axis=1)


def put_rows_under_the_last_checkpoint(run):
    archive, layout, files = Archive(Folder(str(run))), RowLayout(DIM, 1, dtype="float16"), []
    records = layout.blank(0, np.arange(FILE_ROWS))
    scratch = np.empty(2 * records.nbytes, np.uint8)
    for start in range(0, ROWS, FILE_ROWS):
        records["id"], records["step"] = start + np.arange(FILE_ROWS), PRETRAINED
        records["weights"] = halves(records["id"]).astype(np.float16).view(records["weights"].dtype).repeat(DIM // 2, 1)
        records["checksum"] = checksums(records)
        file, content = encode_rows(f"files/000001-filler-{start}.rows", records, layout, scratch)
        archive.folder.write(file.name, content, durable=False)
        files.append(file)
    last = archive.latest()
    history = replace(last.history, tables={"x": last.history.tables["x"] | {"rows": ROWS + 1}})
    archive.commit(replace(last, layers=[Layer(1, files), *last.layers], history=history), keep=1)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_an_export_of_more_than_2_to_the_31_numbers_scores_rightly(exported, tmp_path):
    tree = {
        "data": {"train": write(tmp_path / "a.parquet", x=[-1], y=[1]), "label": "y"},
        "tables": {"x": {"dim": DIM, "features": ["x"], "dtype": "float16"}},
        "model": {"name": "tests.support.models:Recorder"},
    }
    try:
        train(tree, f"run.dir={tmp_path}/run")
        put_rows_under_the_last_checkpoint(tmp_path / "run")
        export = exported(tmp_path / "run", dtype="int8")
        assert sum(path.stat().st_size for path in export.glob("tables/x/*")) > ROWS * DIM > 2**31
        ids = np.array([*range(0, ROWS, 331), 2**31 // DIM - 1, 2**31 // DIM, ROWS - 1])
        scores = Scorer(export).predict(pa.table({"x": [*ids, ROWS]}))["score"]
    finally:
        shutil.rmtree(tmp_path)
    logits = np.append(halves(ids).sum(axis=1) * (DIM // 2) / 100, 0)
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), atol=1e-5)
