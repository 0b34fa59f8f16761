"""Deduplication and the cache's lookup on the device: one contract with the host's, on any streams and back end."""

import functools
import threading

import numpy as np
import pytest
import torch

from app.data.batch import Jagged
from app.embedding.device_distinct import DeviceDeduplicator
from app.embedding.device_slots import DeviceSlots
from app.embedding.distinct import Distinct
from app.embedding.index_choice import indexed_on_device
from app.embedding.initial import Initializer
from app.embedding.reference import TorchBackend
from app.embedding.slots import Slots
from app.errors import EmbankError
from app.system.streams import Streams
from tests.embedding.test_backends import ON_GPU, make_backend
from tests.embedding.test_cache import config_of, use
from tests.embedding.test_gpu_kernels import banks
from tests.support.late_streams import LateStream
from tests.support.optional import HealthCheck, given, settings, st

examples = functools.partial(settings, suppress_health_check=[HealthCheck.function_scoped_fixture])
IDS = st.sampled_from([-(2**63), 2**63 - 1, 2**32, *range(-3, 4)])


def backend_of(kind):
    if kind not in ("late", "reordered"):
        return make_backend(kind)
    backend, lock = make_backend("torch"), threading.RLock()
    backend.streams = Streams(*(LateStream(lock, 0.3 * (kind == "reordered"), number == 0) for number in range(4)))
    return backend


@pytest.fixture(params=["late", "reordered", *ON_GPU])
def backend(request):
    return backend_of(request.param)


def slots_on(backend, capacity):
    slots = DeviceSlots(capacity, backend)
    backend.streams.rows.wait_event(backend.streams.compute.record_event())
    return slots


def screen(backend, slots, ids):
    """Pins these rows as a step would. Returns their slots, and how many of them the host saw."""
    bags = Jagged(np.array([[len(ids)]], np.int32), np.array(ids, np.int64), None)
    rest = slots.screen(DeviceDeduplicator(backend.streams.ids).of(bags, np.zeros(1, np.int32)))
    found = np.array(backend.streams.rows.read(rest.device_slots.clone, len(ids), np.int64))
    found[rest.places] = use(slots, rest.ids)[0]
    return found, len(rest.ids)


def assert_same_rows(rows, expected):
    for name in ("tables", "ids", "row_of_id"):
        np.testing.assert_array_equal(getattr(rows, name), getattr(expected, name), strict=True)


@examples(max_examples=30)
@given(
    st.lists(st.lists(st.lists(IDS, max_size=4), min_size=3, max_size=3), max_size=5),
    st.lists(st.integers(0, 3), min_size=3, max_size=3),
)
def test_the_device_finds_the_host_s_distinct_rows_in_the_host_s_order(backend, samples, table_of_feature):
    lengths = np.array([list(map(len, sample)) for sample in samples], np.int32).reshape(-1, 3)
    bags = Jagged(lengths, np.array([i for sample in samples for bag in sample for i in bag], np.int64), None)
    tables, device = np.array(table_of_feature, np.int32), DeviceDeduplicator(backend.streams.ids)
    rows, expected = device.of(bags, tables), Distinct.of(bags, tables)
    assert_same_rows(rows, expected)
    ranks = [np.array([3, 0], np.int32), expected.tables], [np.array([1, 2**32]), expected.ids]
    assert_same_rows(device.union(*ranks), Distinct.union(*ranks))
    assert_same_rows(rows.among(*ranks, own=1), expected.among(*ranks, own=1))


@examples(max_examples=20)
@given(st.lists(st.sets(st.integers(-10, 10), min_size=1, max_size=4), max_size=30))
def test_a_pinned_row_is_never_evicted_and_every_row_lies_where_the_host_puts_it(backend, steps):
    slots, host, in_flight = slots_on(backend, 12), Slots(12), []
    for ids in map(list, steps):
        in_flight.append((ids, screen(backend, slots, ids)[0]))
        assert in_flight[-1][1].tolist() == use(host, ids)[0].tolist()
        for pinned_ids, pinned_slots in in_flight:
            assert slots.find(np.zeros(len(pinned_ids)), np.array(pinned_ids)).tolist() == pinned_slots.tolist()
        free = 12 - len({row for rows, _ in in_flight for row in rows})
        assert (slots.has_room(free), slots.has_room(free + 1)) == (True, False)
        if len(in_flight) == 3:
            slots.enter(done := in_flight.pop(0)[1])
            slots.unpin(done)
            host.unpin(done)


def test_eviction_stays_the_host_s_through_many_turnovers(backend):
    rng, slots, host = np.random.default_rng(0), slots_on(backend, 200), Slots(200)
    for step in range(150):
        ids = np.unique(rng.zipf(1.1, 12 if step % 2 else 60))
        found, _ = screen(backend, slots, ids)
        assert found.tolist() == use(host, ids)[0].tolist()
        slots.enter(found)
        slots.unpin(found)
        host.unpin(found)


@pytest.mark.parametrize("kind", ["late", "interpreted", *ON_GPU])
def test_steps_that_exactly_fill_the_cache_fit_and_the_host_soon_sees_almost_none_of_their_rows(kind):
    backend = backend_of(kind)
    slots = slots_on(backend, 1000)
    for first_id in (0, -(2**62)):
        seen = []
        for _ in range(5):
            found, by_host = screen(backend, slots, first_id + np.arange(1000))
            assert sorted(found) == list(range(1000))
            assert (slots.ids[found] == first_id + np.arange(1000)).all()
            slots.enter(found)
            slots.unpin(found)
            seen.append(by_host)
        assert seen[0] == 1000
        assert seen[-1] <= 5


def test_rows_of_one_set_that_outnumber_its_ways_are_all_cached(monkeypatch):
    for module in ("reference", "device_slots"):
        monkeypatch.setattr(f"app.embedding.{module}.hash_keys", lambda tables, ids: ids * 0)
    slots = slots_on(backend := backend_of("late"), 30)
    for step in range(3):
        found, by_host = screen(backend, slots, range(30))
        assert (found.tolist(), by_host) == (list(range(30)), 22 if step else 30)
        slots.enter(found)
        slots.unpin(found)


def test_rounding_gets_the_host_s_noise(backend):
    initializer, stream = Initializer(config_of(7, a={"dim": 1}, b={"dim": 1})), backend.streams.compute
    tables, ids = np.array([0, 1, 1], np.int32), np.array([5, -(2**63), 2**63 - 1])
    noise = initializer.device_noise(stream, stream.upload(tables), stream.upload(ids), 10**9)
    np.testing.assert_array_equal(stream.read(noise.clone, 3, np.int64), initializer.noise(tables, ids, 10**9))


@pytest.mark.parametrize("kind", ["fast", "late", "interpreted", *ON_GPU])
def test_the_start_up_check_passes_and_banks_that_need_the_host_keep_it(kind):
    backend = backend_of(kind)
    every = banks({"dim": 16}, {"dim": 2}, {"dim": 32, "admit_after": 2}, {"dim": 16, "expire_after_steps": 5})
    assert indexed_on_device("device", backend, every) == [True, True, False, False]
    assert indexed_on_device("auto", backend, every) == ["cuda" in kind, False, False, False]
    assert indexed_on_device("host", backend, every) == [False] * 4


@pytest.mark.parametrize("fault", ["wrong", "blind", "failing"])
def test_an_index_that_is_wrong_or_fails_is_replaced_loudly(fault, caplog, monkeypatch):
    class Faulty(TorchBackend):
        def find_slots(self, index, tables, ids, slots):
            if fault == "failing":
                raise RuntimeError("no kernel image")
            super().find_slots(index, 2 - tables if fault == "wrong" else tables + 9, ids, slots)

    monkeypatch.setenv("EMBANK_STRICT_KERNELS", "1")
    with pytest.raises(EmbankError, match="index failed its start-up check"):
        indexed_on_device("device", Faulty(torch.device("cpu")), banks({"dim": 4}))
    monkeypatch.delenv("EMBANK_STRICT_KERNELS")
    assert indexed_on_device("device", Faulty(torch.device("cpu")), banks({"dim": 4})) == [False]
    (warning,) = caplog.messages
    assert "index failed its start-up check" in warning
