"""Text files in any encoding. No byte is replaced or dropped."""

import json

import pytest
import yaml

from app.config import build_config, load_config
from app.data.formats import streams
from app.errors import InputError
from tests.support.clicks import click_config
from tests.support.formats import bags_of, read
from tests.support.plain import id_of
from tests.support.ranks import train
from tests.support.servers import embank


def text_of(words, kind="csv"):
    if kind == "jsonl":
        return "".join(json.dumps({"y": 1, "id": word}, ensure_ascii=False) + "\n" for word in words)
    return "y,id\n" + "".join(f"1,{word}\n" for word in words)


def ids_in(tmp_path, content, encoding=None):
    (tmp_path / "a.txt").write_bytes(content)
    return bags_of(read(tmp_path / "a.txt", {"encoding": encoding} if encoding else {}))


def ids_of(words):
    return [[id_of(word)] for word in words]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("shift_jis", ["商品", "書品", "表", "ソ|"]),
        ("windows-1251", ["Москва", "Её"]),
        ("utf-16-be", ["一", "b"]),
        ("utf-8", ["é", "a\ufeffb"]),
    ],
)
def test_a_named_encoding_is_used(tmp_path, kind, encoding, words):
    assert ids_in(tmp_path, text_of(words, kind).encode(encoding), encoding) == ids_of(words)


@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_outranks_the_named_encoding(tmp_path, saved):
    assert ids_in(tmp_path, text_of(["Москва"]).encode(saved), "windows-1251") == ids_of(["Москва"])


@pytest.mark.parametrize("saved", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_unicode_and_windows_1252_need_no_name_even_if_they_show_late(tmp_path, monkeypatch, caplog, saved):
    monkeypatch.setattr(streams, "CHUNK_CHARACTERS", 1000)
    words = [*["plain"] * 2000, "Zürich", "“5 €”", "ÿþa"]
    assert ids_in(tmp_path, text_of(words).encode(saved)) == ids_of(words)
    assert ("read as Windows-1252, as in 'ü'. If that looks wrong, set data.encoding" in caplog.text) == (
        saved == "cp1252"
    )


def test_a_file_joined_from_utf_8_and_windows_1252_reads_as_its_parts(tmp_path):
    content = text_of(["Zürich", "東京"]).encode() + "1,Zürich\n".encode("cp1252")
    assert ids_in(tmp_path, content) == ids_of(["Zürich", "東京", "Zürich"])


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (text_of(["渚", "書", "、"]).encode("shift_jis"), None),
        (text_of(["é"]).encode("cp1252"), "utf-8"),
        (text_of(["a"]).encode() + b"1,\x81", "shift_jis"),
        (text_of(["a"]).encode("utf-16") + b"\x00\xd8", None),
    ],
)
def test_bytes_that_do_not_fit_are_refused_with_the_file_and_the_key(tmp_path, content, encoding):
    with pytest.raises(InputError, match=r"a\.txt .*data\.encoding"):
        ids_in(tmp_path, content, encoding)


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_encoding_that_does_not_exist_is_refused_with_the_config(name):
    with pytest.raises(InputError, match=f"data.encoding is '{name}'"):
        build_config(click_config("a"), [f"data.encoding={name}"])


@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_is_read_as_editors_save_it(tmp_path, saved):
    (path := tmp_path / "a.yaml").write_text(
        "data: {train: a, label: käuft}\ntables: {t: {dim: 2, features: [x]}}", saved
    )
    assert load_config(path).data.label == "käuft"


def test_the_commands_take_an_encoding_for_their_data(tmp_path):
    lines = "y,id\n" + "".join(f"{i % 2},{word}\n" for i, word in enumerate(["商品", "書品", "、"] * 20))
    for encoding in ("shift_jis", "utf-8"):
        (tmp_path / f"{encoding}.csv").write_text(lines, encoding)
    done = embank("init", "shift_jis.csv", "--label", "y", "--encoding", "shift_jis", cwd=tmp_path)
    tree = yaml.safe_load(done.stdout)
    assert tree["data"]["encoding"] == "shift_jis"
    train(tree, f"data.train={tmp_path}/shift_jis.csv", f"run.dir={tmp_path}/run")
    done = embank("predict", "run", "utf-8.csv", "out.parquet", "--encoding", "utf-8", cwd=tmp_path)
    assert "Ids that have a row: id 100.0%" in done.stderr
    done = embank("eval", "run", "utf-8.csv", "--encoding", "utf-8", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["ids_with_row"] == {"id": 1}
