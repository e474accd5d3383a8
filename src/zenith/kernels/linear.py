"""A linear layer and its LoRA update as one autograd node, whatever holds the weight."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from zenith.kernels.matrix import Matrix, project, project_back
from zenith.kernels.plain import Kernels


class LowRank(NamedTuple):
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank], with the adapter's scale in it
    keep: Tensor | None  # dropout's multipliers [T, in]


def linear(
    kernels: Kernels, x: Tensor, weight: Matrix, bias: Tensor | None, update: LowRank | None
) -> Tensor:
    trained = [] if isinstance(weight, Tensor) else [x for x in weight if getattr(x, "requires_grad", False)]
    return cast(Tensor, _Linear.apply(kernels, x, weight, bias, *(update or (None, None, None)), *trained))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        keep: Tensor | None,
        *trained_parts: Tensor,  # all the parts of `weight`, or none
    ) -> Tensor:
        narrow = update = None
        if a is not None and b is not None:
            narrow = kernels.matmul(x if keep is None else x * keep, a.T)
            update = narrow, b.T
        y = project(kernels, x, weight, plus=update)
        if bias is not None:
            y += bias
        ctx.kernels, ctx.weight, ctx.heights = kernels, weight, [len(part) for part in trained_parts]
        needs_x = ctx.needs_input_grad[2] or trained_parts or a is not None
        ctx.save_for_backward(x if needs_x else None, narrow, a, b, keep)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        matmul = ctx.kernels.matmul
        x, narrow, a, b, keep = ctx.saved_tensors
        _, needs_dx, needs_dweight, needs_dbias, *_ = ctx.needs_input_grad
        dx = da = db = update = None
        if a is not None:
            dnarrow = matmul(dy, b)
            da = matmul(dnarrow.T, x if keep is None else x * keep)
            db = matmul(narrow.T, dy).T
            update = dnarrow, a
        if needs_dx:
            dx = project_back(ctx.kernels, dy, ctx.weight, plus=update if keep is None else None)
            if keep is not None and update is not None:
                dx.addcmul_(matmul(*update), keep)
        dweight = matmul(dy.T, x) if needs_dweight else None
        dbias = dy.sum(0) if needs_dbias else None
        dparts = matmul(dy.T, x).split(ctx.heights) if ctx.heights else ()
        return None, dx, dweight, dbias, da, db, None, *dparts
