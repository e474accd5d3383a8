"""Our one decoder. Its modules carry Hugging Face's names, and are born on the meta device."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zenith.kernels.plain import Kernels
from zenith.model.batch import MicroBatch
from zenith.model.block import Block, LayerInputs, Norm
from zenith.model.cache import KeyValueCache, LayerCache
from zenith.model.language_model import LanguageModel, Memory
from zenith.model.linear import Linear
from zenith.model.rope import RopeTable
from zenith.model.vocabulary import TokenRows, TokenTable
from zenith.spec.shape import ModelShape


class Trunk(nn.Module):
    """From tokens to the last hidden states."""

    def __init__(self, kernels: Kernels, shape: ModelShape) -> None:
        super().__init__()
        self.embed_tokens = TokenTable(kernels, shape.vocab_size, shape.hidden_size)
        self.layers = nn.ModuleList(Block(kernels, shape, layer.window) for layer in shape.layers)
        self.norm = Norm(kernels, shape, shape.hidden_size)
        self.recompute = False
        self._kernels, self._shape = kernels, shape
        ropes = {layer.rope for layer in shape.layers}
        self._ropes = {rope: RopeTable(rope, shape.head_dim, shape.context_length) for rope in ropes}

    def forward(self, batch: MicroBatch, cache: Sequence[LayerCache] | None = None) -> Tensor:
        """Returns the states at `batch.predicting` alone."""
        residual, update = self.advance(batch, cache)
        return self.norm.after_adding(residual, update)[1].index_select(0, batch.predicting)

    def advance(self, batch: MicroBatch, cache: Sequence[LayerCache] | None = None) -> tuple[Tensor, ...]:
        """The stream after the layers that this rank has."""
        residual, update = batch.stream or self._first_stream(self.embed_tokens(batch.tokens))
        angles = {rope: table.at(batch.positions) for rope, table in self._ropes.items()}
        for index, (block, layer) in enumerate(zip(self.layers, self._shape.layers, strict=True)):
            if block is None:
                continue
            inputs = LayerInputs(batch, angles[layer.rope], None if cache is None else cache[index])
            if self.recompute and torch.is_grad_enabled():
                residual, update = checkpoint(
                    block, residual, update, inputs, use_reentrant=False, preserve_rng_state=False
                )
            else:
                residual, update = block(residual, update, inputs)
        return residual, update

    def blank_stream(self, tokens: int) -> tuple[Tensor, ...]:
        """Of the shapes and types that pass from layer to layer."""
        return self._first_stream(torch.zeros(tokens, self._shape.hidden_size, device=self._kernels.device))

    def _first_stream(self, embedded: Tensor) -> tuple[Tensor, ...]:
        if self._shape.family.scaled_embedding:
            embedded = embedded * self._shape.hidden_size**0.5
        return embedded, torch.zeros_like(embedded, dtype=self._kernels.dtype)


class Decoder(LanguageModel):
    def __init__(self, kernels: Kernels, shape: ModelShape) -> None:
        super().__init__(kernels)
        self.shape = shape
        self.model = Trunk(kernels, shape)
        self.lm_head = None if shape.tied else TokenTable(kernels, shape.vocab_size, shape.hidden_size)
        self.cache = KeyValueCache(kernels, shape)

    def loss(self, batch: MicroBatch) -> Tensor:
        return self._head().loss(self.model(batch), batch.targets)

    @torch.no_grad()
    def target_losses(self, batch: MicroBatch) -> Tensor:
        return self._head().losses(self.model(batch), batch.targets)

    @torch.no_grad()
    def logits(self, batch: MicroBatch, cache: Sequence[LayerCache] | None = None) -> Tensor:
        return self._head().logits(self.model(batch, cache))

    @torch.no_grad()
    def read(self, memories: Sequence[Memory], tokens: Sequence[Sequence[int]]) -> Tensor:
        return self.logits(*self.cache.extend(memories, tokens))

    def checkpoint_layers(self) -> None:
        self.model.recompute = True

    def linear_names(self) -> list[str]:
        return [name for name, module in self.named_modules() if isinstance(module, Linear)]

    def linear(self, name: str) -> Linear:
        return cast(Linear, self.get_submodule(name))

    def token_tables(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.named_modules() if isinstance(module, TokenTable)}

    def train_token_rows(self, table: str, rows: TokenRows) -> None:
        self.get_submodule(table).trained = rows

    def blocks(self) -> list[nn.Module]:
        return [block for block in self.model.layers if block is not None]

    def after_layers(self) -> list[nn.Module]:
        return [self.model.norm, self._head()]

    def _head(self) -> TokenTable:
        return self.model.embed_tokens if self.lm_head is None else self.lm_head
