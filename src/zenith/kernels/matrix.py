"""Products with a weight matrix that may be quantised, of which only a band of rows is ever expanded."""

from collections.abc import Iterator, Sequence
from math import prod

import torch
from torch import Tensor

from zenith.kernels.plain import Kernels
from zenith.kernels.quantized import Weight

Matrix = Tensor | Sequence[Weight]
"""Ready for the matmul, or frozen parts, one below another, that are expanded for each use and let go."""

BAND = 1 << 25  # weights: 64 MB in bf16, where a large model's head has over 1 GB


def readied(kernels: Kernels, weight: Matrix) -> Matrix:
    """Expanded, if it is no more than one band. Worth it for a matrix that is used several times."""
    if isinstance(weight, Tensor) or sum(prod(part.shape) for part in weight) > BAND:
        return weight
    return kernels.expand(weight)


def project(kernels: Kernels, x: Tensor, weight: Matrix) -> Tensor:
    """`x @ weight.T`."""
    weight = readied(kernels, weight)
    if isinstance(weight, Tensor):
        return kernels.matmul(x, weight.T)
    y = x.new_empty(len(x), sum(part.shape[0] for part in weight))
    for rows, band in _bands(weight):
        y[:, rows] = kernels.matmul(x, kernels.expand([band]).T)
    return y


def project_back(kernels: Kernels, dy: Tensor, weight: Matrix, onto: Tensor | None = None) -> Tensor:
    """`dy @ weight`, added in place to `onto` if given."""
    weight = readied(kernels, weight)
    if isinstance(weight, Tensor):
        return kernels.matmul(dy, weight, onto)
    dx = dy.new_zeros(len(dy), weight[0].shape[1], dtype=torch.float32)
    for rows, band in _bands(weight):
        dx += kernels.matmul(dy[:, rows].contiguous(), kernels.expand([band]))
    return dx.to(dy.dtype) if onto is None else onto.add_(dx)


def _bands(parts: Sequence[Weight]) -> Iterator[tuple[slice, Weight]]:
    offset = 0
    for part in parts:
        rows, columns = part.shape
        height = rows if getattr(part, "transposed", False) else max(64, BAND // columns // 64 * 64)
        for start in range(0, rows, height):
            stop = min(start + height, rows)
            yield slice(offset + start, offset + stop), part if height >= rows else part[start:stop]
        offset += rows
