"""Weights that stay in GGML's quantised blocks, and are expanded only while they are used."""

from dataclasses import dataclass

import gguf
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    blocks: Tensor  # uint8 [rows, bytes a row]; may be a mapped file
    kind: gguf.GGMLQuantizationType

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = gguf.quant_shape_from_byte_shape(self.blocks.shape, self.kind)
        return rows, columns

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = gguf.dequantize(self.blocks.cpu().numpy(), self.kind)
        return torch.from_numpy(values).to(self.blocks.device, dtype)


Weight = Tensor | QuantizedTensor


def dense(weight: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    return weight.dequantize(dtype) if isinstance(weight, QuantizedTensor) else weight.to(dtype)
