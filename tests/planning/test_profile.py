"""The size of the planner's sample."""

import numpy as np
import pytest

from app.data.decoding.decoder import Decoder
from app.planning.profile import take_profile
from tests.support.clicks import write
from tests.support.formats import dataset_of

MOST_IDS = 2**19


def profile_of(folder, lengths, monkeypatch):
    """Also gives how many ids each piece that was decoded had."""
    lists = [np.arange(length) for length in lengths]
    dataset, pieces = dataset_of(folder / write(folder / "a.parquet", id=lists, y=[1] * len(lists))), []

    def decode(self, records, real=Decoder.decode):
        pieces.append(len((batch := real(self, records)).ids.values))
        return batch

    monkeypatch.setattr(Decoder, "decode", decode)
    return take_profile(dataset.config, dataset.train, {}, MOST_IDS), pieces


def test_long_lists_after_short_ones_do_not_swell_the_sample(tmp_path, monkeypatch):
    profile, pieces = profile_of(tmp_path, [1] * 64 + [2000] * 5000, monkeypatch)
    assert MOST_IDS / 2 < profile.sampled * profile.lookups.sum() < 2 * MOST_IDS
    assert max(pieces) < 3 * MOST_IDS
    assert sum(pieces) < 8 * MOST_IDS


@pytest.mark.parametrize("later", [1, 99, 300])
def test_ordinary_data_is_sampled_by_the_length_of_its_first_rows(tmp_path, monkeypatch, later):
    profile, _ = profile_of(tmp_path, [99] * 64 + [later] * 6000, monkeypatch)
    assert profile.sampled == MOST_IDS // 100
