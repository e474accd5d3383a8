"""The output head, its loss and their gradients, a chunk of positions at a time.

Full logits are the largest tensor of a training step. Here they never exist: each chunk's logits turn
into their own gradient, which is used at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from zenith.kernels.matrix import Matrix, project, project_back, readied
from zenith.kernels.plain import Kernels

CHUNK = 512  # positions

CrossEntropy = Callable[[Tensor, Tensor, bool], Tensor]


class Head(NamedTuple):
    weight: Matrix  # [V, C]
    token_ids: Tensor | None = None  # tokens whose rows of the weight are replaced
    token_rows: Tensor | None = None  # by these
    cross_entropy: CrossEntropy | None = None  # in place of the kernels', if other ranks have other rows


def head_logits(kernels: Kernels, hidden: Tensor, head: Head) -> Tensor:
    logits = project(kernels, hidden, head.weight)
    if head.token_rows is not None:
        logits[:, head.token_ids] = kernels.matmul(hidden, head.token_rows.T)
    return logits


def head_losses(kernels: Kernels, hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """The loss at each position, with no gradient."""
    head = head._replace(weight=readied(kernels, head.weight))
    chunks = zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True)
    cross_entropy = head.cross_entropy or kernels.cross_entropy
    return torch.cat([cross_entropy(head_logits(kernels, x, head), y, False) for x, y in chunks])


def head_loss(kernels: Kernels, hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """The summed loss, differentiable."""
    return cast(Tensor, _HeadLoss.apply(kernels, targets, hidden, *head))


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        targets: Tensor,
        hidden: Tensor,
        weight: Matrix,
        token_ids: Tensor | None,
        token_rows: Tensor | None,
        cross_entropy: CrossEntropy | None,
    ) -> Tensor:
        matrix = readied(kernels, weight)
        head = Head(matrix, token_ids, token_rows)
        loss = hidden.new_zeros((), dtype=torch.float32)
        dhidden = torch.empty_like(hidden)
        trains = isinstance(weight, Tensor) and ctx.needs_input_grad[3]
        dweight = torch.zeros_like(cast(Tensor, weight), dtype=torch.float32) if trains else None
        drows = None if token_rows is None else torch.zeros_like(token_rows, dtype=torch.float32)
        for x, y, dx in zip(hidden.split(CHUNK), targets.split(CHUNK), dhidden.split(CHUNK), strict=True):
            dlogits = head_logits(kernels, x, head)
            loss += (cross_entropy or kernels.cross_entropy)(dlogits, y, True).sum()
            through_rows = None
            if token_rows is not None and drows is not None:
                replaced = dlogits[:, token_ids]
                dlogits[:, token_ids] = 0
                kernels.matmul(replaced.T, x, onto=drows)
                through_rows = replaced, token_rows
            dx.copy_(project_back(kernels, dlogits, matrix, plus=through_rows))
            if dweight is not None:
                kernels.matmul(dlogits.T, x, onto=dweight)
        ctx.gradients = dhidden, dweight, None, drows, None
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(None if part is None else part.mul_(dloss) for part in gradients)
