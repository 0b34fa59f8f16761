import json

from tests.support.servers import embank


def test_a_failed_conversion_leaves_no_file(tmp_path):
    lines = [f"1,{i}\n" for i in range(600_000)]
    (tmp_path / "a.csv").write_text("".join(["y,id\n", *lines, "1,2,3\n"]))
    tree = {"data": {"train": "a.csv", "label": "y", "row_group_rows": 200_000}}
    (tmp_path / "run.yaml").write_text(json.dumps(tree | {"tables": {"t": {"dim": 2, "features": ["id"]}}}))
    done = embank("train", "run.yaml", cwd=tmp_path, forked=True)
    assert (done.returncode, "it has 3 cells" in done.stderr) == (2, True)
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == ["a.csv", "run.yaml"]
