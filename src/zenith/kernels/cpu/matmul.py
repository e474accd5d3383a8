"""Calls the C++ matrix product, on the processors where it beats the libraries."""

import struct
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from zenith.kernels.cpu.expansion import as_blocks
from zenith.kernels.cpu.library import Argument, Library
from zenith.kernels.quant.tensor import QuantizedTensor, Weight

_NO_OPERAND = (None, 0, 0, 0, 1)
FEW_TOKENS = 8  # for so few, packing a matrix can cost more than multiplying by it
_MOST_FOR_BLOCKS = 128  # tokens; with more, threads would dequantise the same panel twice


@cache
def is_fastest(dtype: torch.dtype) -> bool:
    """Returns whether our matmul beats the libraries, which alone reach matrix units such as Intel's AMX."""
    vectors, capabilities = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities()
    has_units = dtype == torch.bfloat16 and vectors == "AVX512" and capabilities.get("amx_bf16")
    return vectors in ("AVX2", "AVX512") and not has_units


def matmul(
    library: Library, left: Tensor, right: Tensor, onto: Tensor | None, plus: tuple[Tensor, Tensor] | None
) -> Tensor:
    out = left.new_empty(len(left), right.shape[1]) if onto is None else onto
    operands: list[Argument] = []
    for rows, columns in [(left, right)] if plus is None else [(left, right), plus]:
        fit = rows.shape[1] == len(columns) and (len(rows), columns.shape[1]) == out.shape
        assert fit and rows.dtype == columns.dtype == left.dtype
        operands += *_operand(rows, depth_axis=1), *_operand(columns, depth_axis=0)
    if plus is None:
        operands += *_NO_OPERAND, *_NO_OPERAND
    assert out.dtype in (left.dtype, torch.float32) and (out.stride(1) == 1 or out.shape[1] == 1)
    is_f32 = out.dtype == torch.float32
    library.call("matmul", left.dtype, out, out.stride(0), int(is_f32), int(onto is not None), *operands)
    return out


def matmul_blocks(
    library: Library, x: Tensor, parts: Sequence[Weight], plus: tuple[Tensor, Tensor] | None
) -> Tensor | None:
    """Returns what `matmul` gives for the dequantised parts, or None where another way is better.

    With bf16 instructions it takes even one token, whose result then does not depend on its batch.
    """
    is_q8 = all(isinstance(part, QuantizedTensor) and part.kind.name == "Q8_0" for part in parts)
    fewest = 1 if x.dtype == torch.bfloat16 and (is_q8 or _has_bf16_dot()) else FEW_TOKENS + 1
    if not (fewest <= len(x) <= _MOST_FOR_BLOCKS and is_fastest(x.dtype)):
        return None
    if len(parts) == 1 and isinstance(parts[0], Tensor) and parts[0].dtype == x.dtype:
        return matmul(library, x, parts[0].T, None, plus)
    if not ((blocks := as_blocks(parts)) and all(_is_readable(part, x.shape[1]) for part in blocks)):
        return None
    rows = sum(part.shape[0] for part in parts)
    out, table = x.new_empty(len(x), rows), b"".join(map(_described, blocks))
    extra = (*_operand(plus[0], 1), *_operand(plus[1], 0)) if plus else _NO_OPERAND * 2
    library.call("matmul_blocks", x.dtype, out, *_operand(x, 1), table, rows, *extra)
    return out


@cache
def _has_bf16_dot() -> bool:
    is_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_avx512 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _is_readable(part: QuantizedTensor, columns: int) -> bool:
    is_in_rows = not part.transposed and part.blocks.ndim <= 4 and part.blocks.stride(-1) == 1
    return is_in_rows and part.shape[1] == columns


def _described(part: QuantizedTensor) -> bytes:
    """Returns the `Part` of quantized.h."""
    blocks, missing = part.blocks, 4 - part.blocks.ndim
    sizes, strides = (*[1] * missing, *blocks.shape[:-1]), (*[0] * missing, *blocks.stride()[:-1])
    return struct.pack("8q", part.kind, blocks.data_ptr(), *sizes, *strides)


def _operand(matrix: Tensor, depth_axis: int) -> tuple[Argument, ...]:
    if 1 not in matrix.stride():
        matrix = matrix.contiguous()
    shape, strides = matrix.shape, matrix.stride()
    return matrix, shape[1 - depth_axis], strides[1 - depth_axis], shape[depth_axis], strides[depth_axis]
