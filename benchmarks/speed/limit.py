"""The machine's matmul rate, in GFLOP/s, printed by a process of its own."""

import statistics
import sys
import time
from collections.abc import Callable

import torch

from zenith.kernels.allocator import keeping_freed_memory
from zenith.kernels.devices import choose_kernels
from zenith.spec.recipe import MachineSettings

ROWS, INPUTS, OUTPUTS = 2048, 576, 3072  # the standard job's largest projection


def main(device: str) -> None:
    """The best of PyTorch's matmul, oneDNN's with a prepacked weight, and ours: each a median."""
    kernels = choose_kernels(MachineSettings(device=device))
    x, weight = (torch.randn(n, INPUTS).to(kernels.device, kernels.dtype) for n in (ROWS, OUTPUTS))
    ways: list[Callable[[], torch.Tensor]] = [lambda: x @ weight.T, lambda: kernels.matmul(x, weight.T)]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, ROWS)
        ways.append(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))
    seconds: list[list[float]] = [[] for _ in ways]
    for _ in range(80):
        for way, times in zip(ways, seconds, strict=True):
            started = time.perf_counter()
            way()[0, 0].item()
            times.append(time.perf_counter() - started)
    rate = 2 * ROWS * INPUTS * OUTPUTS / min(map(statistics.median, seconds)) / 1e9
    print("bf16" if kernels.dtype == torch.bfloat16 else "f32", rate)


if __name__ == "__main__":
    with keeping_freed_memory():
        main(sys.argv[1])
