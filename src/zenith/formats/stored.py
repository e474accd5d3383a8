"""A model as it lies on disk, in one vocabulary whatever its format: Hugging Face's names and shapes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gguf import GGUFValue
from torch import Tensor

from zenith.kernels.quantized import Weight

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class LazyWeights(Mapping[str, Weight]):
    """Tensors that are read or computed when asked for and never kept, so a model can stream."""

    def __init__(
        self, shapes: Callable[[], Mapping[str, tuple[int, ...]]], read: Callable[[str], Weight]
    ) -> None:
        self._find_shapes = shapes  # deferred, since for a model on the hub it starts the download
        self._shapes: Mapping[str, tuple[int, ...]] | None = None
        self._read = read

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        if self._shapes is None:
            self._shapes = self._find_shapes()
        return self._shapes

    def __getitem__(self, name: str) -> Weight:
        if name not in self:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter: each adapted layer computes with `weight + alpha / rank * b @ a`."""

    rank: int
    alpha: float
    factors: Mapping[str, tuple[Tensor, Tensor]]  # layer name -> a [rank, in], b [out, rank]
    token_ids: tuple[int, ...] = ()  # tokens whose embedding and head rows were trained
    token_rows: Mapping[str, Tensor] = field(default_factory=dict)  # layer name -> those rows, whole
    dropout: float = 0.0

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class StoredModel:
    name: str  # what finds the base weights again: a hub name or an absolute path
    config: Mapping[str, Any]  # config.json
    generation_config: Mapping[str, Any]
    tokenizer: "PreTrainedTokenizerBase"
    weights: LazyWeights  # of the base; a tied head is absent
    fingerprint: Callable[[], str]  # of the base weights' content
    revision: str | None = None  # the commit, for a model on the hub
    adapter: Adapter | None = None
    gguf_metadata: Mapping[str, GGUFValue] = field(default_factory=dict)  # where the base is a GGUF
