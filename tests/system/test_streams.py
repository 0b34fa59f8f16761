"""A rank's work goes to its own GPU, though every thread starts on GPU 0."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import embank
from app.embedding import gpu
from app.embedding.reference import DeviceBags
from app.system.background import in_background
from app.system.streams import CudaStream
from tests.support.absent_cuda import install_cuda

SECOND = torch.device("cuda", 1)


def test_a_stream_uses_its_own_gpu_on_any_thread_and_leaves_the_current_one_as_it_was(monkeypatch):
    cuda = install_cuda(monkeypatch)
    stream = CudaStream(SimpleNamespace(device=SECOND, wait_event=cuda.use))
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, **where: torch.zeros(shape, dtype=dtype))

    def work():
        stream.upload(np.empty(0, np.float32))
        stream.wait_event(stream.record_event())
        return cuda.current

    assert in_background(work, "prefetch").result() == 0
    assert set(cuda.used) == {1}


def test_triton_launches_on_the_gpu_that_has_the_rows(monkeypatch):
    cuda = install_cuda(monkeypatch)
    monkeypatch.setattr(gpu, "add_runs", {(1, 1): lambda *arguments, **options: cuda.use()})
    gradients = torch.zeros(1, 4).as_subclass(type("OnSecond", (torch.Tensor,), {"device": SECOND}))
    bags = DeviceBags(torch.tensor([0, 1]), torch.tensor([0]), None)
    gpu.GpuBackend(torch.device("cpu")).accumulate(gradients, bags, torch.ones(1, 4))
    assert (cuda.used, cuda.current) == ([1], 0)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tables_train_on_a_gpu_that_is_not_the_current_one(tmp_path):
    settings = {"item": {"dim": 4, "features": ["x"]}}, {"optimizer": "sgd", "lr": 1}, {"dir": tmp_path}
    tables, batch = embank.EmbeddingTables(*settings, device=SECOND), {"x": torch.tensor([7])}
    before = tables(batch)["x"]
    before.sum().backward()
    tables.step()
    with torch.no_grad():
        torch.testing.assert_close(tables(batch)["x"], before - 1)
    tables.close()
    assert torch.cuda.current_device() == 0
