"""BatchNorm, and micro-batches of one sample."""

import pytest
import torch
from torch import nn

from app.training.lone_sample import batch_norms, taking_one_sample
from tests.support.clicks import BATCH_SIZE, click_config, write_clicks
from tests.support.plain import PlainModel
from tests.support.ranks import train


def config_with_last_step_of(samples, folder):
    tree = click_config(write_clicks(folder / "train.parquet", samples=2 * BATCH_SIZE + samples))
    tree["model"]["options"], tree["train"]["optimizer"] = {"batch_norm": True}, "sgd"
    return tree


def test_a_last_step_of_one_sample_is_trained_with_the_running_statistics(tmp_path, device):
    tree = config_with_last_step_of(1, tmp_path)
    plain = PlainModel(tree)
    plain.model.register_forward_pre_hook(lambda model, inputs: model.layers[1].train(len(inputs[0]) > 1) and None)
    tree["train"]["epochs"] = 2
    trained = train(tree, keys=plain.train().rows, device=device)
    assert trained.dense["layers.1.num_batches_tracked"] == 4
    torch.testing.assert_close(trained.dense, plain.model.state_dict(), rtol=0, atol=1e-5)
    torch.testing.assert_close({k: torch.tensor(x) for k, x in trained.rows.items()}, plain.rows, rtol=0, atol=1e-5)


@pytest.mark.parametrize("samples", [1, 4, 5])
def test_a_last_step_with_lone_samples_gives_one_model_on_any_number_of_live_workers(tmp_path, samples, caplog):
    tree = config_with_last_step_of(samples, tmp_path)
    one, three = (train(tree, "cluster.workers=[1, 4]", live=live) for live in (1, 3))
    assert one.summary.samples == 2 * BATCH_SIZE + samples
    torch.testing.assert_close(three.dense, one.dense, rtol=0, atol=1e-5)
    assert "BatchNorm" not in caplog.text


def test_lone_samples_in_every_step_are_warned_of(tmp_path, caplog):
    train(config_with_last_step_of(0, tmp_path), f"train.accumulation_steps={BATCH_SIZE}", "train.max_steps=1")
    assert f"BatchNorm learns no statistics. Raise train.batch_size to {2 * BATCH_SIZE} or more" in caplog.text


def test_a_layer_that_sees_many_values_of_one_sample_or_keeps_no_statistics():
    over_fields, forgetful = nn.BatchNorm1d(2), nn.BatchNorm1d(6, track_running_stats=False)
    model = nn.Sequential(over_fields, nn.Flatten(), forgetful)
    nn.init.constant_(forgetful.bias, 0.5)
    with taking_one_sample(batch_norms(model)):
        output = model(torch.arange(6.0).reshape(1, 2, 3))
    torch.testing.assert_close(output, torch.full((1, 6), 0.5), rtol=0, atol=1e-4)
    torch.testing.assert_close(over_fields.running_mean, torch.tensor([0.1, 0.4]))
    assert forgetful.training
