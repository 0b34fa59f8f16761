"""Compiles each launch that the GPU back end makes, for sm_80 and sm_90, without running it.

Launches go through Triton's JIT, which specialises a kernel for aligned pointers and for arguments equal to 1. It
prints `kernel:target` for each kernel that it compiles, and `constant:kernel.argument` for each such 1.
"""

import itertools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from app.config import EmbeddingConfig
from app.embedding import gpu
from app.embedding.optimizers import Update, row_layout
from app.embedding.reference import DeviceBags, DeviceIndex


class AbsentGpu:
    """What the JIT asks of CUDA's driver before it compiles. Each capability is a device, with its own cache."""

    capability = 0

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_instead_of_launching():
    driver, run, seen = AbsentGpu(), JITFunction.run, set()
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, *arguments, grid, warmup, **options):
        for driver.capability in (80, 90):
            compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
            assert compiled.asm["cubin"]
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                print(f"{kernel.__name__}:{compiled.asm['ptx'].partition('.target')[2].split()[0].rstrip(',')}")
                for (place, *_), value in compiled.src.constants.items():
                    if value == 1 and not kernel.params[place].is_constexpr:
                        print(f"constant:{kernel.__name__}.{kernel.params[place].name}")

    JITFunction.run = compile_only


if __name__ == "__main__":
    compile_instead_of_launching()
    backend = gpu.GpuBackend(torch.device("cpu"))
    tables, ids = torch.zeros(3, dtype=torch.int32), torch.arange(3)
    backend.find_slots(DeviceIndex(torch.zeros(2, 8, dtype=torch.int32), tables, ids), tables, ids, ids)
    for count, weighted, dim in [*itertools.product([10, 5000], [False, True], [64]), (10, False, 1), (10, False, 6)]:
        bags = DeviceBags(torch.tensor([0, count]), torch.arange(count), torch.ones(count) if weighted else None)
        upstream = torch.zeros(2, dim)[1:]  # Aligned to 16 bytes only if the width is a multiple of 4.
        backend.accumulate(torch.zeros(count, dim), bags, upstream)
    optimizers = ["sgd", "rowwise_adagrad", "adagrad", "partial_rowwise_adam", "adam"]
    for optimizer, (dtype, dim) in itertools.product(optimizers, [("float32", 128), ("float16", 6), ("bfloat16", 64)]):
        config, slots = EmbeddingConfig(optimizer), torch.arange(2)
        rows = backend.allocate(2, dim, dtype), backend.allocate(2, row_layout(config, dim).state)
        backend.update(
            *rows, slots, torch.zeros(2, dim), Update(config, 1, noise=None if dtype == "float32" else slots)
        )
