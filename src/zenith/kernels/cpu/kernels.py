"""The tuned path for a CPU: our C++ kernels, and what is left where they cannot be compiled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from zenith.config.shape import Activation
from zenith.kernels.cpu import expansion, functions, matmul, recurrent
from zenith.kernels.cpu.library import Library
from zenith.kernels.delta_rule import DeltaInputs, States
from zenith.kernels.paged import Paging
from zenith.kernels.plain import Factors, Kernels
from zenith.kernels.quant.tensor import Weight
from zenith.kernels.softmax import USUAL, Softmax

_ONEDNN_FROM = 1 << 24  # multiply-adds; below this the call costs more than it saves
# A deeper product, as with the head's gradient, is summed in slices. Its left operand would otherwise be
# copied whole, and then read from memory once for each panel of the right.
_DEEPEST, _SLICE, _SLICED_FROM = 16384, 4096, 256  # the last is in rows


@dataclass(frozen=True)
class CpuKernels(Kernels):
    """The CPU kernels that need no compiler."""

    @property
    def has_grouped_matmul(self) -> bool:
        return False  # on a CPU PyTorch's loops over the groups too, with a slower matmul than ours

    def matmul(self, left: Tensor, right: Tensor, onto: Tensor | None = None, plus: Factors = None) -> Tensor:
        if left.dtype == torch.float16:  # it adds in f32 and rounds once, as a GPU does, and is not emulated
            product = self.matmul(left.float(), right.float()).half()
            out = product if onto is None else onto.add_(product)
            return out if plus is None else self.matmul(*plus, onto=out)
        # PyTorch gives bf16 to oneDNN but f32 to MKL, which runs at under half speed on AMD's processors.
        large = left.numel() * right.shape[1] >= _ONEDNN_FROM and min(*left.shape, right.shape[1]) > 8
        if left.dtype != torch.float32 or not large or not torch.backends.mkldnn.is_available():
            return super().matmul(left, right, onto, plus)
        product = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        out = product if onto is None else onto.add_(product)
        return out if plus is None else super().matmul(*plus, onto=out)


@dataclass(frozen=True)
class NativeKernels(CpuKernels):
    library: Library

    is_fused = True

    @property
    def attention_block(self) -> int:
        return functions.ATTENTION_BLOCK

    def matmul(self, left: Tensor, right: Tensor, onto: Tensor | None = None, plus: Factors = None) -> Tensor:
        if not matmul.is_fastest(left.dtype) or left.numel() == 0 or right.numel() == 0:
            return super().matmul(left, right, onto, plus)
        if len(right) <= _DEEPEST or len(left) < _SLICED_FROM:
            return matmul.matmul(self.library, left, right, onto, plus)
        total = (
            left.new_zeros(len(left), right.shape[1], dtype=torch.float32) if onto is None else onto.float()
        )
        for factors in zip(left.split(_SLICE, 1), right.split(_SLICE), strict=True):
            matmul.matmul(self.library, *factors, total, plus)
            plus = None
        return total.to(left.dtype) if onto is None else onto.copy_(total)

    def expand(self, parts: Sequence[Weight]) -> Tensor:
        needs_no_kernel = any(
            isinstance(x, Tensor) and (x.dtype == self.dtype or x.requires_grad) for x in parts
        )
        if needs_no_kernel or not (blocks := expansion.as_blocks(parts)):
            return super().expand(parts)
        return expansion.expand(self.library, blocks, self.dtype)

    def matmul_blocks(self, x: Tensor, parts: Sequence[Weight], plus: Factors = None) -> Tensor | None:
        return matmul.matmul_blocks(self.library, x, parts, plus)

    def multiply_blocks(self, x: Tensor, parts: Sequence[Weight]) -> Tensor | None:
        blocks = expansion.as_blocks(parts) if len(x) <= matmul.FEW_TOKENS else None
        if not blocks or any(part.transposed for part in blocks):
            return None
        return expansion.multiply(self.library, x, blocks)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.dtype != self.dtype:
            return super().rms_norm(x, weight, eps)
        return cast(Tensor, functions.RmsNorm.apply(self.library, x, None, weight, eps)[1])

    def add_rms_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total, normed = functions.RmsNorm.apply(self.library, update, residual, weight, eps)
        return total, normed

    def rotate(self, x_thd: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return cast(Tensor, functions.Rotate.apply(self.library, x_thd, cos, sin))

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return cast(Tensor, functions.Gate.apply(self.library, gate_up, activation))

    def attention(
        self,
        q_thd: Tensor,
        k_tgd: Tensor,
        v_tgd: Tensor,
        bounds: Tensor,
        scale: float,
        window: int | None,
        softmax: Softmax = USUAL,
    ) -> Tensor:
        window = min(window or 1 << 30, 1 << 30)
        tensors, numbers = (q_thd, k_tgd, v_tgd, softmax.sinks, bounds), (scale, window, softmax.cap)
        return cast(Tensor, functions.FlashAttention.apply(self.library, *tensors, *numbers))

    def paged_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pages: Tensor,
        paging: Paging,
        scale: float,
        window: int | None,
        softmax: Softmax = USUAL,
    ) -> Tensor:
        if q.shape[2] % 16:  # the kernel works in whole vectors
            return super().paged_attention(q, k, v, pages, paging, scale, window, softmax)
        return functions.paged_attention(
            self.library, (q, k, v), pages, paging, scale, window or 1 << 30, softmax
        )

    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, silu: bool
    ) -> Tensor:
        if x.dtype != self.dtype:
            return super().causal_conv(x, weight, bias, positions, silu)
        return cast(Tensor, recurrent.Convolve.apply(self.library, x, weight, bias, positions, silu))

    def delta_rule(self, inputs: DeltaInputs, bounds: Tensor, states: States | None) -> Tensor:
        return cast(Tensor, recurrent.DeltaRule.apply(self.library, bounds, states, *inputs))

    def gated_rms_norm(self, x_thd: Tensor, gate_thd: Tensor, weight: Tensor, eps: float) -> Tensor:
        return cast(Tensor, recurrent.GatedRmsNorm.apply(self.library, x_thd, gate_thd, weight, eps))

    def cross_entropy(self, logits_tv: Tensor, targets: Tensor, differentiate: bool) -> Tensor:
        if not _is_regular(logits_tv, targets):
            return super().cross_entropy(logits_tv, targets, differentiate)
        return self.capped_cross_entropy(logits_tv, targets, differentiate, 0)

    def capped_cross_entropy(
        self, logits_tv: Tensor, targets: Tensor, differentiate: bool, cap: float
    ) -> Tensor:
        if not _is_regular(logits_tv, targets):
            return super().capped_cross_entropy(logits_tv, targets, differentiate, cap)
        losses = torch.empty(len(targets), dtype=torch.float32)
        arguments = logits_tv, targets.long().contiguous(), losses, *logits_tv.shape, int(differentiate)
        self.library.call("cross_entropy", logits_tv.dtype, *arguments, float(cap))
        return losses


def _is_regular(logits_tv: Tensor, targets: Tensor) -> bool:
    """Returns whether the C++ can take them. Unlike PyTorch, it does not check the indices."""
    return logits_tv.is_contiguous() and not ((targets < 0) | (targets >= logits_tv.shape[1])).any()
