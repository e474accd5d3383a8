"""AdamW over f32 weights, with its state keyed by parameter name."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from zenith.spec.recipe import StepSettings

_STATE = "/"  # model.norm.weight/exp_avg


class Optimizer:
    def __init__(self, weights: Mapping[str, nn.Parameter], settings: StepSettings) -> None:
        self._weights, self._clip = weights, settings.grad_clip
        groups = [
            {"params": [x for x in weights.values() if x.ndim >= 2], "weight_decay": settings.weight_decay},
            {"params": [x for x in weights.values() if x.ndim < 2], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(
            groups, betas=(settings.beta1, settings.beta2), eps=settings.eps, fused=True
        )

    def clip_gradients(self) -> float:
        """Returns their norm before clipping."""
        norm = nn.utils.get_total_norm([x.grad for x in self._weights.values() if x.grad is not None])
        if 0 < self._clip < norm:
            nn.utils.clip_grads_with_norm_(list(self._weights.values()), self._clip, norm)
        return norm.item()

    def step(self, rate: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = rate
        self._adamw.step()
        # The model's bf16 copies go by version, and a fused kernel writes behind autograd's back.
        torch.autograd.graph.increment_version(list(self._weights.values()))

    def zero_grad(self) -> None:
        self._adamw.zero_grad()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """All that a checkpoint must hold: each trained weight, and its moments."""
        for name, weight in self._weights.items():
            yield name, weight
            for key, value in self._adamw.state.get(weight, {}).items():
                yield f"{name}{_STATE}{key}", value

    @torch.no_grad()
    def restore(self, key: str, value: Tensor) -> None:
        """Takes back one of `tensors`."""
        name, _, moment = key.partition(_STATE)
        weight = self._weights[name]
        if moment:
            self._adamw.state[weight][moment] = value.to(weight.device, copy=True)
        else:
            weight.copy_(value)
