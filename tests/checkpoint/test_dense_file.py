import safetensors.torch
import torch

from app.checkpoint.dense_file import join_dense, split_dense


def test_a_dense_file_is_what_the_safetensors_library_reads_and_writes():
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    weights = {name: torch.arange(6).view(2, 3).T.to(getattr(torch, name)) for name in names.split()}
    weights |= {"tied é": weights["float32"], "empty": torch.zeros(0, 3), "strided": torch.arange(4.0)[::4]}
    of_optimizer = {"optimizer/step/float32": torch.tensor(7.0)}
    stored = {f"model/{name}": tensor for name, tensor in weights.items()} | of_optimizer
    torch.testing.assert_close(safetensors.torch.load(join_dense(weights, of_optimizer)), stored, rtol=0, atol=0)
    theirs = safetensors.torch.save(
        {name: x.clone(memory_format=torch.contiguous_format) for name, x in stored.items()}
    )
    torch.testing.assert_close(split_dense(theirs), (weights, of_optimizer), rtol=0, atol=0)
