"""AdamW, or Muon with AdamW, over f32 weights, with the state keyed by parameter name."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zenith.model.vocabulary import is_hidden_matrix
from zenith.spec.recipe import StepSettings

_STATE = "/"  # model.norm.weight/exp_avg


class _StayInF32(TorchFunctionMode):
    """Muon always orthogonalises in bf16, which a CPU without those instructions does many times slower."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (Tensor.clone if function is Tensor.bfloat16 else function)(*args, **kwargs or {})


class Optimizer:
    def __init__(
        self, weights: Mapping[str, nn.Parameter], settings: StepSettings, matmul_dtype: torch.dtype
    ) -> None:
        self._weights, self._clip = weights, settings.grad_clip
        by_muon = {
            name: x
            for name, x in weights.items()
            if settings.optimizer == "muon" and is_hidden_matrix(name, x.shape)
        }
        others = [x for name, x in weights.items() if name not in by_muon]
        groups = [
            {"params": [x for x in others if x.ndim >= 2], "weight_decay": settings.weight_decay},
            {"params": [x for x in others if x.ndim < 2], "weight_decay": 0.0},
        ]
        adamw = torch.optim.AdamW(
            groups, betas=(settings.beta1, settings.beta2), eps=settings.eps, fused=True
        )
        self._precision = _StayInF32 if by_muon and matmul_dtype == torch.float32 else nullcontext
        self._rules: list[torch.optim.Optimizer] = [adamw]
        if by_muon:
            muon = torch.optim.Muon(
                list(by_muon.values()),
                weight_decay=settings.weight_decay,
                momentum=settings.beta1,
                adjust_lr_fn="match_rms_adamw",  # so that one learning rate suits both
            )
            self._rules.append(muon)
        self._state_of = {name: self._rules[name in by_muon].state[x] for name, x in weights.items()}

    def clip_gradients(self) -> float:
        """Returns their norm before clipping."""
        norm = nn.utils.get_total_norm([x.grad for x in self._weights.values() if x.grad is not None])
        if 0 < self._clip < norm:
            nn.utils.clip_grads_with_norm_(list(self._weights.values()), self._clip, norm)
        return norm.item()

    def step(self, rate: float) -> None:
        for rule in self._rules:
            for group in rule.param_groups:
                group["lr"] = rate
            with self._precision():
                rule.step()
        # The model's bf16 copies go by version, and a fused kernel writes behind autograd's back.
        torch.autograd.graph.increment_version(list(self._weights.values()))

    def zero_grad(self) -> None:
        for rule in self._rules:
            rule.zero_grad()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """All that a checkpoint must hold: each trained weight, and its moments."""
        for name, weight in self._weights.items():
            yield name, weight
            for key, value in self._state_of[name].items():
                yield f"{name}{_STATE}{key}", value

    @torch.no_grad()
    def restore(self, key: str, value: Tensor) -> None:
        """Takes back one of `tensors`."""
        name, _, moment = key.partition(_STATE)
        weight = self._weights[name]
        if moment:
            self._state_of[name][moment] = value.to(weight.device, copy=True)
        else:
            weight.copy_(value)
