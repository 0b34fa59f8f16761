"""What moves a row and what does not, and calls that come out of order."""

import copy
import gc
import os
import signal
import threading
import weakref

import pytest
import torch

from app.embedding.shard import Shard
from embank import EmbankError, InputError
from tests.library.checks import assert_close, first, rows, train, x

TEN_ROWS = {"cache_size": 10 * 16}
DECAY = {"weight_decay": 0.5}


def test_a_row_that_several_micro_batches_use_moves_once(make):
    tables = make(embedding=DECAY)
    for ids in ([1, 2], [2, 2, 3]):
        tables(x(*ids))["x"].sum().backward()
    tables.step(lr_factor=0.5)
    assert_close(rows(tables, 1, 2, 3), 0.75 * first(1, 2, 3) - 0.5 * torch.tensor([[1], [3], [1]]))
    assert tables.stats()["item"] | {"rows": 3, "lookups": 5, "cache_misses": 3} == tables.stats()["item"]


def test_two_backward_passes_of_one_forward_pass_add_up(make):
    tables = make()
    vectors = tables(x(1))["x"]
    vectors.sum().backward(retain_graph=True)
    tables(x(2))
    vectors.sum().backward()
    tables.step()
    assert_close(rows(tables, 1), first(1) - 2)


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_forward_pass_without_a_backward_pass_makes_and_moves_no_row(make, prefetch):
    tables, steps = make(embedding=DECAY), [[x(1, 2), x(2, 3), x(4)]]
    train(tables, 1)
    for unused, used, _ in tables.prefetch(steps) if prefetch else steps:
        kept = tables(unused)
        tables(used)["x"].sum().backward()
        tables.step()
    assert kept["x"].requires_grad
    assert_close(rows(tables, 1, 2, 3), 0.5 * first(1, 2, 3) - 1)
    assert (tables.stats()["item"]["rows"], tables.steps) == (3, 2)


def test_forward_passes_that_are_thrown_away_do_not_fill_the_cache(make):
    tables = make(storage=TEN_ROWS)
    for start in range(0, 100, 5):
        tables(x(*range(start, start + 5)))
    tables.step()
    assert (tables.stats()["item"]["rows"], tables.steps) == (0, 0)


@pytest.mark.parametrize("prefetch", [False, True])
def test_losses_that_are_kept_do_not_keep_their_steps(make, monkeypatch, prefetch):
    tables, steps, losses, lookups, update = make(), [x(1)] * 3, [], weakref.WeakSet(), Shard.update
    monkeypatch.setattr(Shard, "update", lambda *given: (lookups.update(given[1].lookups), update(*given)))
    for features in tables.prefetch(steps) if prefetch else steps:
        losses.append(tables(features)["x"].sum())
        losses[-1].backward()
        tables.step()
    assert lookups
    train(tables, 1)
    gc.collect()
    assert len(lookups) == 1  # The last step's.


def test_a_loop_that_never_calls_step_is_warned(make):
    tables = make()
    for _ in range(256):
        tables(x(1))["x"].sum().backward()
    with pytest.warns(UserWarning, match=r"256 backward passes without tables\.step\(\)"):
        tables(x(1))


def test_requires_grad_freezes_and_thaws_the_tables(make):
    tables = make().requires_grad_(False)
    for features in tables.prefetch([x(1)] * 2):
        assert not tables(features)["x"].requires_grad
    train(tables.requires_grad_(), 1)
    assert_close(rows(tables, 1), first(1) - 1)


def test_clipping_says_that_its_arguments_come_in_another_order_than_torchs(make):
    with pytest.raises(InputError, match="max_norm comes first"):
        make().clip_grad_norm_([torch.zeros(1)], 1.0)


def test_zero_grad_skips_a_step_but_may_come_between_forward_and_backward(make):
    tables = make()
    tables(x(1))["x"].sum().backward()
    vectors = tables(x(2))["x"]
    tables.zero_grad()
    vectors.sum().backward()
    tables.step()
    tables(x(2))["x"].mul(torch.nan).sum().backward()
    assert tables.clip_grad_norm_(1).isnan()
    tables.zero_grad()
    train(tables, 2)
    assert_close(rows(tables, 1, 2), torch.cat([torch.zeros(1, 4), first(2) - 2]))


def test_evaluation_changes_nothing_and_needs_no_cache(make):
    tables = make(storage=TEN_ROWS)
    train(tables, 1)
    before = tables.stats()["item"]["rows"], tables.steps
    with torch.no_grad():
        assert_close(tables(x(1, 2))["x"], first(1, 2) - torch.tensor([[1], [0]]))
    vectors = tables.eval()(x(*range(1, 1000)))["x"]
    tables.step()
    assert not vectors.requires_grad
    assert_close(vectors, torch.cat([first(1) - 1, torch.zeros(998, 4)]))
    assert (tables.stats()["item"]["rows"], tables.steps) == before


def test_a_step_after_eval_is_refused_and_keeps_its_gradients(make):
    tables = make()
    tables(x(1))["x"].sum().backward()
    with pytest.raises(InputError, match=r"After eval\(\) no row may change"):
        tables.eval().step()
    tables.train().step()
    assert_close(rows(tables, 1), first(1) - 1)


@pytest.mark.parametrize("call", ["step", "clip_grad_norm_"])
def test_a_backward_pass_after_the_end_of_its_step_is_refused(make, call):
    tables = make()
    late = tables(x(1))["x"]
    getattr(tables, call)(1)
    with pytest.raises(InputError, match=rf"A backward pass came after {call}\(\)"):
        late.sum().backward()
    tables.step()
    train(tables, 2)
    assert tables.stats()["item"]["rows"] == 1


def test_rows_that_outgrow_the_cache_are_refused_and_the_step_goes_on(make):
    tables = make(storage=TEN_ROWS)
    with pytest.raises(InputError, match=r"storage\.cache_size is too small: step 1 needs 176 bytes for its 11 rows"):
        tables(x(*range(11)))
    for _ in range(2):
        tables(x(*range(8)))["x"].sum().backward()
    with pytest.raises(InputError, match=r"for its 11 rows.* of 3 forward passes, with no tables\.step\(\)"):
        tables(x(7, 8, 9, 10))
    tables.step()
    assert_close(rows(tables, 7), first(7) - 2)


def test_admission_without_prefetch_takes_one_lookup_a_step(make):
    tables = make({"item": {"dim": 4, "features": ["x"], "admit_after": 2}, "user": {"dim": 4, "features": ["u"]}})
    loss = tables(x(1, 1, 2))["x"].sum() + tables({"u": [1]})["u"].sum()
    with pytest.raises(InputError, match=r"tables\.item\.admit_after counts a whole step's ids.*prefetch"):
        tables(x(2))
    loss.backward()
    tables.step()
    assert_close(rows(tables, 1, 2), torch.cat([first(1) - 2, torch.zeros(1, 4)]))


def test_the_tables_are_a_module_like_others(make):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables, self.linear = make(), torch.nn.Linear(4, 1, bias=False)

        def forward(self, features):
            return self.linear(self.tables(features)["x"])

    model = Model()
    torch.nn.init.ones_(model.linear.weight)
    with torch.inference_mode():
        assert model.eval()(x(1)).item() == 0
    with torch.autocast("cpu", torch.bfloat16):
        model.train()(x(1)).sum().backward()
    torch.compile(model, backend="eager")(x(1)).sum().backward()
    model.double()(x(1)).sum().backward()
    model.float().tables.step()
    assert_close(rows(model.tables, 1), first(1) - 3)
    with pytest.warns(UserWarning, match="holds no rows"):
        assert list(model.state_dict()) == ["linear.weight"]
    with pytest.raises(InputError, match="cannot be pickled or copied"):
        copy.deepcopy(model)
    with pytest.raises(InputError, match="in use on cpu"):
        model.to("meta")


def test_a_default_dtype_of_float64_is_followed(make, request):
    expected = first(1) - 2
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    tables = make({"item": {"dim": 4, "features": ["x"]}, "user": {"dim": 2, "features": ["u"], "pooling": "mean"}})
    tables(x(1))["x"].sum().backward()
    train(tables, 1)
    assert_close(rows(tables, 1), expected.double())


def test_the_default_device_is_followed_only_when_the_tables_are_made(make):
    features, expected = x(1), first(1) - 2
    with torch.device("meta"):
        tables = make(pooling="mean")
        with pytest.raises(InputError, match=r"on the meta device\. First call to_empty"):
            tables(features)
        tables.to_empty(device="cpu")
        for _ in range(2):
            tables(features)["x"].sum().backward()
        tables.step()
    assert_close(rows(tables, 1), expected)


def test_scratch_files_go_with_the_tables(make, tmp_path):
    with make(storage=TEN_ROWS) as tables:
        train(tables, 1)
        assert list((tmp_path / "ssd").iterdir())
    assert not list((tmp_path / "ssd").iterdir())
    with pytest.raises(InputError, match="have been closed"):
        tables(x(1))


def test_ctrl_c_waits_for_the_end_of_an_update(make, monkeypatch):
    tables, update, handler = make(), Shard.update, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(Shard, "update", lambda *arguments: (os.kill(os.getpid(), signal.SIGINT), update(*arguments)))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    with pytest.raises(KeyboardInterrupt):
        train(tables, 1)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert tables.steps == 1
    assert_close(rows(tables, 1), first(1) - 1)


@pytest.mark.parametrize("by", ["signal", "thread"])
def test_a_save_from_a_signal_handler_or_a_thread_waits_for_the_end_of_an_update(
    make, monkeypatch, request, tmp_path, by
):
    tables, loaded, update = make(), make(), Shard.update
    thread = threading.Thread(target=tables.save, args=[tmp_path / "saved"])
    handler = signal.signal(signal.SIGTERM, lambda *_: thread.run())
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, handler))

    def disturbed_update(*arguments):
        if by == "signal":
            signal.raise_signal(signal.SIGTERM)
        else:
            thread.start()
            thread.join(0.2)
        update(*arguments)

    monkeypatch.setattr(Shard, "update", disturbed_update)
    train(tables, 1)
    if by == "thread":
        thread.join()
    loaded.load(tmp_path / "saved")
    assert_close(rows(loaded, 1), first(1) - 1)


@pytest.mark.parametrize("prefetch", [False, True])
def test_after_a_full_disk_the_tables_refuse_to_save_until_they_are_loaded(make, mount, tmp_path, prefetch):
    tables = make(storage={"dir": mount("tmpfs", "size=1m"), "cache_size": 2**17 * 16})
    train(tables, 1)
    tables.save(tmp_path / "saved")
    steps = ({"x": torch.arange(2**16) + step * 2**16} for step in range(100))

    def fill():
        for features in tables.prefetch(steps) if prefetch else steps:
            tables(features)["x"].sum().backward()
            tables.step()

    with pytest.raises(EmbankError, match=r"(?i)space|full"):
        fill()
    with pytest.raises(EmbankError, match="The tables have failed"):
        tables.save(tmp_path / "saved")
    tables.close()
    loaded = make()
    loaded.load(tmp_path / "saved")
    assert_close(rows(loaded, 1), first(1) - 1)
