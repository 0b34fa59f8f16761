import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.filesystems import writing


def test_a_file_appears_with_its_parents_when_it_is_whole(tmp_path):
    table, path = pa.table({"id": [1, 2, 3]}), tmp_path / "new/folder/a.parquet"
    with writing(str(path)) as stream:
        pq.write_table(table, stream)
        size = stream.tell()
        assert not path.exists()
    assert (pq.read_table(path), path.stat().st_size, list(path.parent.iterdir())) == (table, size, [path])


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def interrupted():
        with writing(str(tmp_path / "a")) as stream:
            stream.write(b"new")
            raise KeyboardInterrupt

    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


def test_two_writers_of_one_file_do_not_mix_their_bytes(tmp_path):
    with writing(str(tmp_path / "a")) as first, writing(str(tmp_path / "a")) as second:
        first.write(b"first")
        second.write(b"the second")
    assert (tmp_path / "a").read_bytes() == b"first"


def test_a_failure_is_an_os_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"), writing(str(tmp_path / "file/a")):
        pass
