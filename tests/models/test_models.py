import itertools

import pytest
import torch

from app.config import build_config
from app.errors import InputError
from app.models.build import build_model
from app.models.dlrm import DLRM
from tests.support.clicks import click_config


def build(*overrides):
    return build_model(build_config(click_config("unused"), overrides))


def test_dlrm_feeds_its_top_the_bottom_s_output_and_every_dot_product():
    model = DLRM(3, {"a": 4, "b": 4}, bottom=[5, 4], top=[6])
    dense, a, b = torch.randn(2, 3), torch.randn(2, 4), torch.randn(2, 4)
    bottom = model.bottom(dense)
    dots = [(x * y).sum(dim=1, keepdim=True) for x, y in itertools.combinations([a, b, bottom], 2)]
    expected = model.output(model.top(torch.cat([bottom, *dots], dim=1)))[:, 0]
    torch.testing.assert_close(model(dense, {"b": b, "a": a}), expected)


@pytest.mark.parametrize("dense_dim", [0, 3])
@pytest.mark.parametrize("dims", [{"a": 4}, {"a": 4, "b": 4}, {"a": 1, "b": 6, "c": 130}])
@pytest.mark.parametrize("options", [{}, {"bottom": [], "top": []}])
def test_every_input_and_parameter_of_dlrm_gets_a_gradient(dense_dim, dims, options):
    torch.manual_seed(0)
    model, pooled = (
        DLRM(dense_dim, dims, **options),
        {key: torch.randn(5, dim, requires_grad=True) for key, dim in dims.items()},
    )
    logits = model(torch.randn(5, dense_dim), pooled)
    logits.sum().backward()
    assert logits.shape == (5,)
    assert all(tensor.grad.any() for tensor in (*pooled.values(), *model.parameters()))


def test_the_seed_decides_the_first_weights():
    first, again, other = (build("model.name=dlrm", f"run.seed={seed}").output.weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=dcn", "It must be dlrm or my_module:MyModel"),
        ("model.name=nowhere:Model", "could not be imported.*No module named 'nowhere'"),
        ("model.name=tests.support.models:Absent", "no attribute 'Absent'"),
        ("model.name=os:getcwd", "subclass of torch.nn.Module"),
        ("model.name=tests.support.models:WrongShape", r"returned \[3, 2\] for 3 samples"),
        ("model.options.hidden=x", r"could not be built .*models\.py, line \d+"),
        ("model={name: dlrm, options: {topp: [3]}}", "'topp'.*It takes dense_dim, feature_dims, bottom, top"),
        ("model={name: dlrm, options: {top: 3}}", "list of layer sizes"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_training(override, message):
    with pytest.raises(InputError, match=message):
        build(override)
