"""Makes room in the embedding and the head for tokens that were added to the tokenizer."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from zenith.formats.stored import LazyWeights, StoredModel
from zenith.kernels.quantized import QuantizedTensor, Weight, dense, quantize, strips

_TABLE = re.compile(r"embed|wte|head")


def with_rows_for(stored: StoredModel, token_ids: Sequence[int]) -> StoredModel:
    """A new row is the mean of the others, so the model predicts as before and seldom picks the new token."""
    config = dict(stored.config)
    text_config = config
    if "vocab_size" not in config and "text_config" in config:
        text_config = config["text_config"] = dict(config["text_config"])
    before, after = text_config.get("vocab_size"), max(token_ids, default=-1) + 1
    if before is None or after <= before:
        return stored
    text_config["vocab_size"] = after

    def grows(name: str) -> bool:
        return stored.weights.shapes[name][:1] == (before,) and _TABLE.search(name) is not None

    def shapes() -> dict[str, tuple[int, ...]]:
        return {
            name: (after, *size[1:]) if grows(name) else size for name, size in stored.weights.shapes.items()
        }

    def read(name: str) -> Weight:
        return _grown(stored.weights[name], after - before) if grows(name) else stored.weights[name]

    return replace(stored, config=config, weights=LazyWeights(shapes, read))


def _grown(table: Weight, count: int) -> Weight:
    if not isinstance(table, QuantizedTensor):
        mean = table.mean(0, dtype=torch.float32).to(table.dtype)
        return torch.cat([table, mean.expand(count, *mean.shape)])
    mean = torch.stack([dense(table[rows]).sum(0) for rows in strips(table)]).sum(0) / table.shape[0]
    added = quantize(mean.repeat(count, 1), table.kind)
    return QuantizedTensor(torch.cat([table.packed(), added.packed()]), table.kind)
