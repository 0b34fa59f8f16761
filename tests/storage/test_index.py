import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from app.storage.index import Index


@given(st.integers(0, 2**32))
def test_the_index_behaves_as_a_dict(seed):
    rng, index, expected = np.random.default_rng(seed), Index(max_load=0.95, growth=1.05), {}
    universe = [(table, row_id) for table in (0, 4095) for row_id in [*range(-100, 100), -(2**63), 2**63 - 1]]
    for _ in range(12):
        keys = [universe[i] for i in rng.integers(len(universe), size=100)]
        if rng.random() < 0.7:
            numbers = rng.choice([0, 1, 2**32 - 2], len(keys)).tolist()
            for key, number, before in zip(keys, numbers, index.put(*np.array(keys).T, numbers), strict=True):
                assert before == expected.get(key, -1)
                expected[key] = number
        else:
            index.remove(*np.array(keys).T)
            expected = {key: number for key, number in expected.items() if key not in keys}
        assert len(index) == len(expected)
        assert index.get(*np.array(universe).T).tolist() == [expected.get(key, -1) for key in universe]


def test_growing_past_several_million_keys_loses_none():
    index, ids = Index(max_load=0.875, growth=1.2), np.arange(3_000_000)
    for part in np.split(ids, 6):
        index.put(np.zeros_like(part), part << 20, part)
    np.testing.assert_array_equal(index.get(np.zeros_like(ids), ids << 20), ids)
