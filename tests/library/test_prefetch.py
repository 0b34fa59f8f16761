"""`prefetch` changes when rows are fetched, and nothing else."""

import threading

import pytest
import torch
from torch.utils.data import DataLoader

from embank import InputError
from tests.library.checks import assert_close, first, rows, train, x
from tests.support.servers import wait_until

TEN_ROWS = {"cache_size": 10 * 16}


def overlapping(steps=30):
    return [x(*range(start, start + 4)) for start in range(steps)]


def run(tables, steps, **options):
    for features in tables.prefetch(steps, **options):
        tables(features)["x"].sum().backward()
        tables.step()


def test_rows_are_fetched_before_their_step(make):
    tables = make()
    for features in tables.prefetch(overlapping(3)):
        slots = tables._loop.tables.shard.caches[0].tier.slots
        wait_until(lambda slots=slots: slots.filled == 6, seconds=30, every=0.01)
        assert_close(tables(features)["x"], first(*features["x"].tolist()))


def test_the_loop_may_evaluate_and_save_between_and_within_steps(make, tmp_path):
    tables, loaded = make(storage=TEN_ROWS), make()
    for step, features in enumerate(tables.prefetch(overlapping())):
        uses = torch.tensor([[sum(row - 3 <= earlier <= row for earlier in range(step))] for row in range(33)])
        expected = (first(*range(33)) - uses) * (uses > 0)
        tables(features)["x"].sum().backward()
        assert_close(rows(tables, *range(33)), expected)
        if step % 10 == 5:
            tables.save(tmp_path / "saved")
            loaded.load(tmp_path / "saved")
            assert_close(rows(loaded, *range(33)), expected)
        tables.step()


def test_a_data_loader_with_workers_feeds_it(make):
    tables = make(storage=TEN_ROWS)
    loader = DataLoader([{"x": row} for row in range(40)], batch_size=4, num_workers=1)
    for _ in range(2):
        run(tables, loader)
    assert_close(rows(tables, *range(40)), first(*range(40)) - 2)


def test_a_data_loaders_worker_has_no_copy_of_the_cache_and_may_not_use_the_tables(make):
    tables = make()
    train(tables, 1)
    cache = tables._loop.tables.shard.caches[0].tier.weights

    def in_the_worker(_):
        with pytest.raises(InputError, match="in use in the process that this one was forked from"):
            tables(x(1))
        return bool(cache.numpy().any())

    assert list(DataLoader([0], collate_fn=in_the_worker, num_workers=1)) == [False]
    assert cache.any()


def test_announced_ids_may_come_back_in_another_integer_type(make):
    tables = make()
    run(tables, [x(1)], features=lambda step: {"x": step["x"].int()})
    assert_close(rows(tables, 1), first(1) - 1)


def test_steps_may_be_skipped(make):
    tables = make(storage=TEN_ROWS)
    for step, features in enumerate(tables.prefetch(overlapping())):
        if step % 3:
            tables(features)["x"].sum().backward()
            tables.step() if step == 20 else tables.zero_grad()
    assert (tables.steps, tables.stats()["item"]["rows"]) == (1, 4)
    assert_close(rows(tables, 20), first(20) - 1)


def test_in_evaluation_it_only_yields(make):
    tables = make(storage=TEN_ROWS).eval()
    assert [len(tables(batch)["x"]) for batch in tables.prefetch([x(*range(50))] * 2)] == [50, 50]


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda: x(*range(11)), InputError, "cache_size is too small: step 4 needs"),
        (lambda: {"x": [0.5]}, InputError, "'x', sample 0"),
        (lambda: {"y": [1]}, InputError, "No table has the feature 'y'"),
        (lambda: (x(1), torch.ones(1)), InputError, "found dict, Tensor where it needs a step's features"),
        (lambda: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_an_error_comes_in_its_turn_and_leaves_the_tables_whole(make, bad, error, message):
    tables = make(storage=TEN_ROWS)
    with pytest.raises(error, match=message):
        run(tables, (bad() if step == 3 else x(1) for step in range(20)))
    train(tables, *range(10))
    assert_close(rows(tables, 1), first(1) - 4)


def test_a_lookup_that_was_not_announced_is_refused(make):
    tables = make()
    for features in tables.prefetch([x(1, 2)]):
        features["x"][0] = 5
        with pytest.raises(InputError, match="In forward pass 1, 'x' is not what was prefetched"):
            tables(features)
        with torch.no_grad():
            assert_close(tables(features)["x"], first(5, 2))
        tables(x(1, 2))["x"].sum().backward()
        with pytest.raises(InputError, match="forward pass 2 of a step with 1"):
            tables(x(1, 2))
        tables.step()
        with pytest.raises(InputError, match=r"A forward pass came after step\(\)"):
            tables(x(1, 2))
    assert_close(rows(tables, 1, 2), first(1, 2) - 1)


def test_gradients_never_cross_the_edge_of_a_prefetched_step_in_silence(make):
    tables = make(storage=TEN_ROWS)
    steps = tables.prefetch(overlapping())
    tables(next(steps))["x"].sum().backward()
    with pytest.raises(InputError, match=r"went on without step\(\)"):
        next(steps)
    for features in tables.prefetch(overlapping()):
        tables(features)["x"].sum().backward()
        break
    with pytest.raises(InputError, match=r"was left before step\(\)"):
        tables.step()
    tables(x(1))["x"].sum().backward()
    with pytest.raises(InputError, match="began in the middle of a step"):
        run(tables, overlapping())
    tables.step()
    assert_close(rows(tables, 1), first(1) - 1)


def test_a_new_loop_or_closing_ends_one_that_was_left_open(make):
    before, tables = set(threading.enumerate()), make(storage=TEN_ROWS)
    left, left_too = tables.prefetch(overlapping()), tables.prefetch(overlapping())
    next(left)
    run(tables, [x(1)] * 3)
    assert_close(rows(tables, 1), first(1) - 3)
    next(left_too)
    tables.close()
    for steps in (left, left_too):
        with pytest.raises(InputError, match="was ended by"):
            next(steps)
    wait_until(lambda: set(threading.enumerate()) <= before, seconds=30, every=0.01)
