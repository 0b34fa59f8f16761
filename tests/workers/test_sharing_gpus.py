from ray.train.v2._internal.callbacks import accelerators
from ray.train.v2.api.config import ScalingConfig

from app.workers.backend import OwnProcessGroups


def test_ray_train_shows_the_workers_on_a_node_each_other_s_gpus(monkeypatch):
    shared, workers = [], ["first", "second"]
    monkeypatch.setattr(accelerators, "_share_cuda_visible_devices", shared.append)
    callback = accelerators.AcceleratorSetupCallback(OwnProcessGroups(), ScalingConfig(num_workers=2, use_gpu=True))
    callback.before_init_train_context(workers)
    assert shared == [workers]
