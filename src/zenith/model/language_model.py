"""What training and inference ask of a model, whichever code computes it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from zenith.kernels.plain import Kernels
from zenith.model.batch import MicroBatch
from zenith.model.linear import Linear
from zenith.model.vocabulary import TokenRows
from zenith.spec.sample import NO_TARGET, Sample


@dataclass
class Memory:
    """One sequence during generation: the tokens that the model has read, and what it kept of them."""

    tokens: list[int] = field(default_factory=list)
    state: Any = None

    def fork(self) -> "Memory":
        """A sequence that has read the same, and goes on by itself."""
        return Memory(list(self.tokens), deepcopy(self.state))


class LanguageModel(nn.Module, ABC):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    @abstractmethod
    def loss(self, batch: MicroBatch) -> Tensor:
        """The loss summed over the batch's targets, differentiable."""

    @abstractmethod
    def target_losses(self, batch: MicroBatch) -> Tensor:
        """The loss of each target, with no gradient."""

    @abstractmethod
    def logits(self, batch: MicroBatch) -> Tensor:
        """f32 [targets, V]: the prediction for each target, with no gradient."""

    @abstractmethod
    def read(self, memories: Sequence[Memory], tokens: Sequence[Sequence[int]]) -> Tensor:
        """Continues each sequence with its tokens. Returns f32 [sequences, V] for the token after them."""

    @abstractmethod
    def checkpoint_layers(self) -> None:
        """From now on, recompute each layer in the backward pass in place of keeping its activations."""

    @abstractmethod
    def linear_names(self) -> list[str]:
        """The layers that can take an adapter, by their Hugging Face names."""

    @abstractmethod
    def linear(self, name: str) -> Linear:
        """One of those layers, ready to take an adapter."""

    @abstractmethod
    def token_tables(self) -> dict[str, nn.Module]:
        """The embedding, and the head unless it is tied, by their Hugging Face names."""

    @abstractmethod
    def train_token_rows(self, table: str, rows: TokenRows) -> None:
        """Lets `rows` stand in for theirs in one of those tables."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The layers that follow one another, each of which is called once a pass."""

    def idle_batch(self) -> MicroBatch:
        """For a rank that has no sample left and must make a pass with the others. It teaches nothing."""
        nothing = Sample(np.zeros(1, np.int32), np.full(1, NO_TARGET, np.int32))
        return MicroBatch.of([nothing], self.kernels.device)

    def conclude_step(self, applied: bool) -> dict[str, Any]:
        """Ends what the model counts over a step, and returns it for the metrics."""
        return {}

    @property
    def samples_per_pass(self) -> int | None:
        """The most samples that one micro-batch may hold in training, if the model has a limit."""
        return None

    def named_weights(self) -> dict[str, nn.Parameter]:
        """Every parameter once, by its Hugging Face name."""
        return dict(self.named_parameters())

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_weights().items() if weight.requires_grad}
