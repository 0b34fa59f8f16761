"""Compiles each launch that the GPU back end makes, for sm_80 and sm_90, without running it."""

import itertools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from app.config import EmbeddingConfig
from app.embedding import gpu
from app.embedding.optimizers import Update, row_layout
from app.embedding.reference import DeviceBags


class Compiling:
    def __init__(self, kernel):
        self.kernel, self.seen = kernel, set()

    def __getitem__(self, programs):
        return self.compile

    def compile(self, *arguments, **options):
        pairs = list(zip(self.kernel.params, arguments, strict=True))
        constants = {param.name: value for param, value in pairs if param.is_constexpr or value is None}
        types = {param.name: "constexpr" if param.name in constants else mangle_type(value) for param, value in pairs}
        if (key := repr((types, constants))) not in self.seen:
            self.seen.add(key)
            for capability in (80, 90):
                source = triton.compiler.ASTSource(self.kernel, types, constants)
                code = triton.compile(source, GPUTarget("cuda", capability, 32), options).asm
                assert code["cubin"]
                print(f"{self.kernel.__name__}:{code['ptx'].partition('.target')[2].split()[0].rstrip(',')}")


if __name__ == "__main__":
    gpu.add_runs, gpu.update_rows = Compiling(gpu.add_runs), Compiling(gpu.update_rows)
    backend = gpu.GpuBackend(torch.device("cpu"))
    for count, weighted in itertools.product([10, 5000], [False, True]):
        bags = DeviceBags(torch.tensor([0, count]), torch.arange(count), torch.ones(count) if weighted else None)
        backend.accumulate(torch.zeros(count, 64), bags, torch.zeros(1, 64))
    optimizers = ["sgd", "rowwise_adagrad", "adagrad", "partial_rowwise_adam", "adam"]
    for optimizer, (dtype, dim) in itertools.product(optimizers, [("float32", 128), ("float16", 6), ("bfloat16", 64)]):
        config, slots = EmbeddingConfig(optimizer), torch.arange(2)
        rows = backend.allocate(2, dim, dtype), backend.allocate(2, row_layout(config, dim).state)
        backend.update(
            *rows, slots, torch.zeros(2, dim), Update(config, 1, noise=None if dtype == "float32" else slots)
        )
