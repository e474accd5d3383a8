"""The linear seam: how a weight is stored, the precision of its matmul and its adapter are independent."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zenith.kernels.dropout import keep_multipliers
from zenith.kernels.linear import LowRank, linear
from zenith.kernels.matrix import Matrix
from zenith.kernels.plain import Kernels
from zenith.kernels.quantized import Weight
from zenith.model.stacking import Stack, spans


@dataclass(frozen=True)
class Dropout:
    rate: float
    channel_keys: Tensor


class LoRA(nn.Module):
    def __init__(self, a: Tensor, b: Tensor, scale: float, dropout: Dropout | None) -> None:
        super().__init__()
        self.a, self.b = nn.Parameter(a), nn.Parameter(b)
        self.scale, self.dropout = scale, dropout


class Linear(nn.Module):
    """The parameters of one projection. A `Projection` computes with them."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.weight: Weight = nn.Parameter(torch.empty(outputs, inputs, device="meta"))
        self.bias = nn.Parameter(torch.empty(outputs, device="meta")) if bias else None
        self.lora: LoRA | None = None


class Projection:
    """Linear layers that read the same input, as one matmul with their outputs side by side."""

    def __init__(self, kernels: Kernels, *layers: Linear) -> None:
        self._kernels, self._layers = kernels, layers
        self._weight, self._bias, self._a, self._b = (Stack(kernels) for _ in range(4))

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        weight = as_one(self._weight, [layer.weight for layer in self._layers])
        biases = [layer.bias for layer in self._layers if layer.bias is not None]
        bias = self._bias.rows(biases) if biases else None
        return linear(self._kernels, x, weight, bias, self._update(dropout_keys))

    def _update(self, dropout_keys: Tensor | None) -> LowRank | None:
        """The layers' adapters as one, whose `b` is block-diagonal. They share a dropout mask."""
        outputs = spans([layer.outputs for layer in self._layers])
        adapted = [(layer.lora, rows) for layer, rows in zip(self._layers, outputs, strict=True)]
        loras = [lora for lora, _ in adapted if lora is not None]
        if not loras:
            return None
        ranks = spans([len(lora.a) for lora in loras])
        blocks = list(zip([rows for lora, rows in adapted if lora is not None], ranks, strict=True))
        shape = outputs[-1].stop, ranks[-1].stop
        b = self._b.arrange([lora.b for lora in loras], blocks, shape, loras[0].scale)
        keep = None
        if dropout_keys is not None and (dropout := loras[0].dropout):
            keep = keep_multipliers(dropout_keys, dropout.channel_keys, dropout.rate, self._kernels.dtype)
        return LowRank(self._a.rows([lora.a for lora in loras]), b, keep)


def as_one(stack: Stack, weights: Sequence[Weight]) -> Matrix:
    """Dense weights are stacked once. Quantised or sharded ones stay apart, and are joined at each use."""
    dense = [weight for weight in weights if isinstance(weight, Tensor)]
    return stack.rows(dense) if len(dense) == len(weights) and stack.is_kept else weights
