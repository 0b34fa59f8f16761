"""The tables under torchrun, beside DDP."""

from tests.support.clicks import click_config
from tests.support.own_loop import OwnLoop, demanding
from tests.support.plain import PlainModel
from tests.support.servers import ROOT, torchrun


def test_three_ranks_agree_with_plain_pytorch_and_trade_saves_with_one(clicks, tmp_path):
    tree = demanding(click_config(clicks))
    OwnLoop(tree, tmp_path).train(3, until=7).save(tmp_path / "saved")
    output = torchrun(3, "-m", "tests.library.on_three_ranks", clicks, tmp_path, cwd=ROOT)
    assert output.count("passed") == 3 * 8
    assert not list((tmp_path / "ssd").iterdir())
    loop = OwnLoop(tree, tmp_path, "7KiB").load(tmp_path / "saved")
    assert loop.tables.steps == 14
    loop.train().assert_is(PlainModel(tree).train())
