import shutil

import pyarrow.parquet as pq
import pytest

from app.data.examples.movielens import convert_movielens
from app.errors import InputError


def test_the_download_gives_the_reference_files(shared_data, tmp_path):
    reference = shared_data / "movielens"
    archive = shutil.make_archive(tmp_path / "ml-latest-small", "zip", reference, "raw")
    for source in (reference / "raw", tmp_path / archive):
        convert_movielens(source, tmp_path / "out")
        for name in ("train.parquet", "eval.parquet"):
            assert pq.read_table(tmp_path / "out" / name).equals(pq.read_table(reference / name))


def test_a_folder_without_the_ratings_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read ratings\.csv"):
        convert_movielens(tmp_path, tmp_path / "out")
