"""A user's loop gives the model of plain PyTorch, and that of the trainer."""

import pytest
import torch

from tests.support import ranks
from tests.support.clicks import click_config
from tests.support.own_loop import OwnLoop, demanding
from tests.support.plain import plain


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("cache_size", ["7KiB", "64MiB"])
@pytest.mark.parametrize("change", [dict, demanding])
def test_twenty_steps_agree_with_plain_pytorch(clicks, tmp_path, device, change, cache_size, accumulation, prefetch):
    tree = change(click_config(clicks))
    loop = OwnLoop(tree, tmp_path, cache_size, device).train(accumulation, prefetch)
    loop.assert_is(plain(tree))
    assert any(table["ssd_read_bytes"] for table in loop.tables.stats().values()) == (cache_size == "7KiB")


@pytest.mark.parametrize(
    "storage", [{"lookahead": 0}, {"host_cache_size": "4KiB"}, {"bulk_init_chunk_size": "2KiB"}], ids=str
)
def test_storage_settings_change_nothing(clicks, tmp_path, storage):
    tree = click_config(clicks)
    OwnLoop(tree, tmp_path, "4KiB", **storage).train(3, prefetch=True).assert_is(plain(tree))


@pytest.mark.parametrize(("accumulation", "prefetch"), [(1, False), (3, True)])
def test_admission_counts_a_whole_step_and_goes_on_from_a_save(clicks, tmp_path, accumulation, prefetch):
    tree = click_config(clicks)
    tree["tables"]["item"] |= {"admit_after": 3, "admit_counters": 2**16, "expire_after_steps": 6}
    OwnLoop(tree, tmp_path, "4KiB").train(accumulation, prefetch, until=9).save(tmp_path / "saved")
    OwnLoop(tree, tmp_path).load(tmp_path / "saved").train(accumulation, prefetch).assert_is(plain(tree))


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_loop_that_was_left_goes_on_where_it_was(clicks, tmp_path, prefetch):
    tree = demanding(click_config(clicks))
    loop = OwnLoop(tree, tmp_path, "7KiB").train(2, prefetch=True, until=5).train(2, prefetch, until=11)
    loop.train(3, prefetch=True).assert_is(plain(tree))


def test_sixteen_bit_rows_get_the_bits_of_the_trainer(clicks, tmp_path):
    tree = click_config(clicks) | {"embedding": {"dtype": "bfloat16", "offload_optimizer_state": False}}
    tree["train"] |= {"lr": 0}  # The trainer's dense optimizer rounds in its own way.
    keys = [key for key in plain(click_config(clicks)).rows if key[0] == "user"]
    expected = ranks.train(tree, keys=keys).rows
    tables = OwnLoop(tree, tmp_path, "4KiB").train(prefetch=True).tables.eval()
    found = tables({"user": [row_id for _, row_id in keys]})["user"]
    assert torch.equal(found, torch.stack([torch.from_numpy(expected[key]) for key in keys]))


def test_the_rows_of_a_run_load(clicks, tmp_path):
    tree = click_config(clicks)
    trained = ranks.train(tree, f"run.dir={tmp_path}/run", "cluster.workers=2")
    loop = OwnLoop(tree, tmp_path, "4KiB")
    loop.tables.load(tmp_path / "run")
    loop.module.load_state_dict(trained.dense)
    loop.assert_is(plain(tree))
    assert loop.tables.steps == 20
