import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from app.storage.precision import from_float32, to_float32


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@given(st.lists(st.floats(-65504, 65504, width=32)))
@example([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -1e-7])
def test_weights_round_to_the_nearest_as_torch_s_do(dtype, numbers):
    weights = np.array(numbers, np.float32)
    expected = torch.from_numpy(weights).to(getattr(torch, dtype)).float()
    np.testing.assert_array_equal(to_float32(from_float32(weights, dtype), dtype), expected)
