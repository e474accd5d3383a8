"""Calls quantized.cpp, which dequantises blocks, or multiplies by them, at the speed of memory."""

from collections.abc import Sequence

import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from zenith.kernels.cpu.library import Library
from zenith.kernels.quant.decoders import DECODERS
from zenith.kernels.quant.shipped import ShippedType
from zenith.kernels.quant.tensor import QuantizedTensor, Weight

_KINDS = frozenset({*DECODERS, *ShippedType})  # those that quantized.cpp has, beside the two below
_SIXTEEN_BITS = {torch.float16: GgmlType.F16, torch.bfloat16: GgmlType.BF16}
_SIXTEEN_BIT_BLOCK = 32  # as in quantized.cpp


def as_blocks(parts: Sequence[Weight]) -> list[QuantizedTensor] | None:
    """Returns the parts as the kernels read them, or None if they cannot read one. Nothing is copied."""
    blocks = []
    for part in parts:
        if isinstance(part, QuantizedTensor) and part.kind in _KINDS:
            blocks.append(part)
        elif isinstance(part, Tensor) and _is_in_whole_blocks(part):
            blocks.append(QuantizedTensor(part.view(torch.uint8), _SIXTEEN_BITS[part.dtype]))
        else:
            return None
    return blocks


def _is_in_whole_blocks(part: Tensor) -> bool:
    return part.dtype in _SIXTEEN_BITS and part.is_contiguous() and part.shape[1] % _SIXTEEN_BIT_BLOCK == 0


def expand(library: Library, parts: Sequence[QuantizedTensor], dtype: torch.dtype) -> Tensor:
    """Dequantises the parts into one matrix, stacked by rows."""
    if parts[0].transposed:
        return expand(library, [parts[0].T], dtype).T  # such a layer shares its matmul with no other
    heights = [part.shape[0] for part in parts]
    matrix = torch.empty(sum(heights), parts[0].shape[1], dtype=dtype)
    for part, rows in zip(parts, matrix.split(heights), strict=True):
        library.call(f"expand_{part.kind.name.lower()}", dtype, part.packed(), rows, rows.numel())
    return matrix


def multiply(library: Library, x: Tensor, parts: Sequence[QuantizedTensor]) -> Tensor:
    """Returns `x @ parts.T`, reading each block once for every four rows of `x`."""
    inputs = x.float().contiguous()
    outputs = [inputs.new_empty(len(x), part.shape[0]) for part in parts]
    for part, out in zip(parts, outputs, strict=True):
        name = f"multiply_{part.kind.name.lower()}"
        library.call(name, torch.float32, part.packed(), inputs, out, len(x), *part.shape)
    return torch.cat(outputs, dim=1).to(x.dtype)
