"""What a layer is given: the stream that flows through all layers, and what stays the same beside it."""

from dataclasses import dataclass

from torch import Tensor

from zenith.model.batch import MicroBatch
from zenith.model.cache import LayerCache

Stream = tuple[Tensor, ...]
"""The f32 residual, the update still to be added to it, and with experts what one router hands the next.

Each has the tokens as its first dimension. Adding is left to the next norm, where it is cheapest.
"""


@dataclass(frozen=True)
class LayerInputs:
    batch: MicroBatch
    angles: tuple[Tensor, Tensor]
    cache: LayerCache | None = None  # during generation
