from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed.checkpoint as dcp

from app.errors import InputError
from app.serving.torchrec_tables import export_tables, import_tables
from app.serving.trained import Trained
from tests.support.clicks import write
from tests.support.ranks import train


@pytest.mark.parametrize("kind", ["state.pt", "folder"])
def test_torchrec_s_tables_come_back_unchanged_and_pool_alike(tmp_path, kind):
    torchrec = pytest.importorskip("torchrec")

    def model():
        shapes = {"user": (50, 8, torchrec.PoolingType.SUM), "item": (70, 4, torchrec.PoolingType.MEAN)}
        tables = [
            torchrec.EmbeddingBagConfig(n, d, name, feature_names=[name], pooling=p)
            for name, (n, d, p) in shapes.items()
        ]
        return torch.nn.ModuleDict({"sparse": torchrec.EmbeddingBagCollection(tables)})

    theirs, back, source = model(), model(), tmp_path / kind
    torch.save(theirs.state_dict(), source) if kind == "state.pt" else dcp.save(
        theirs.state_dict(), checkpoint_id=source, no_dist=True
    )
    tables = import_tables(source, f"{tmp_path}/tables", tmp_path)
    for name, table in tables.items():
        table |= {"features": [name], "frozen": True, "pooling": "mean" if name == "item" else "sum"}
    bags = {"user": [[0], [49, 3], []], "item": [[69, 1, 1], [], [5]]}
    tree = {"data": {"train": write(tmp_path / "a.parquet", y=[0, 1, 0], **bags), "label": "y", "shuffle": False}}
    trained = train(
        tree | {"tables": tables, "model": {"name": "tests.support.models:Recorder"}}, f"run.dir={tmp_path}/run"
    )
    flat = [bag for name in bags for bag in bags[name]]
    ids = torchrec.KeyedJaggedTensor(
        list(bags), torch.tensor([x for bag in flat for x in bag]), lengths=torch.tensor(list(map(len, flat)))
    )
    for name, ours in trained.models[0].seen[-1][2].items():
        np.testing.assert_allclose(ours, theirs["sparse"](ids)[name].detach(), atol=1e-6)

    export_tables(Trained.find(f"{tmp_path}/run"), out := f"{tmp_path}/back-{kind}", "sparse.", tmp_path)
    back.load_state_dict(torch.load(out)) if kind == "state.pt" else dcp.load(
        back.state_dict(), checkpoint_id=out, no_dist=True
    )
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_table_without_rows_is_numbered_anew(shop, tmp_path):
    export_tables(Trained.find(f"{shop.folder}/export"), f"{tmp_path}/a.pt", "", tmp_path)
    state, ids = torch.load(tmp_path / "a.pt"), pq.read_table(tmp_path / "a.pt.ids/tag_sum.parquet").to_pylist()
    found = {("tag_sum", x["id"]): state["embedding_bags.tag_sum.weight"][x["row"]] for x in ids}
    expected = {key: row for key, row in shop.plain.rows.items() if key[0] == "tag_sum"}
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert state["embedding_bags.item.weight"].shape == (900, 6)


@pytest.mark.parametrize(
    ("content", "message"), [({"w": torch.ones(1)}, "has no key like"), (Path("code"), "Cannot read")]
)
def test_what_is_not_a_state_dict_of_tables_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        import_tables(tmp_path / "a.pt", f"{tmp_path}/out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]
