"""An adapter as the GGUF file that llama.cpp's --lora and Ollama's ADAPTER apply to an untouched base."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zenith.config.errors import InputError
from zenith.config.exports import Quant
from zenith.config.shape import shares_experts
from zenith.formats.gguf.container import PlannedTensor, write_contents
from zenith.formats.gguf.layout import Piece, TensorLayout
from zenith.formats.gguf.metadata import typed
from zenith.formats.gguf.mix import FILE_TYPES
from zenith.formats.gguf.writer import GgufPlan
from zenith.kernels.quant.tensor import dense
from zenith.model.adapter import Adapter

_EMBEDDING = "model.embed_tokens"

Factors = tuple[Tensor, Tensor]  # (a, b), whose product `b @ a`, times the adapter's scale, is a change


def write_lora(plan: GgufPlan, path: Path, quant: Quant) -> None:
    adapter = plan.model.adapter
    assert adapter is not None
    changed = _changed_tensors(plan, adapter)
    changes = {f"{layer}.weight": _change(plan, adapter, layer) for layer in _layers(adapter)}
    tensors = []
    for tensor in changed:
        a, b = _factors(tensor, changes)
        if tensor.pieces[0].name == f"{_EMBEDDING}.weight":  # llama.cpp looks a token up in the first factor
            a, b = b, a.T
        # llama.cpp scales each tensor by alpha over the last size of its own second factor.
        for suffix, factor in (("lora_a", a), ("lora_b", b * (b.shape[-1] / adapter.rank))):
            name = f"{tensor.name}.{suffix}"
            tensors.append(PlannedTensor(name, tuple(factor.shape), FILE_TYPES[quant][1], factor.contiguous))
    metadata = {
        "general.architecture": plan.architecture.name,
        "general.type": "adapter",
        "general.name": plan.metadata["general.name"].value,
        "general.file_type": FILE_TYPES[quant][0].value,
        "adapter.type": "lora",
        "adapter.lora.alpha": float(adapter.alpha),
    }
    write_contents(path, typed(metadata), tensors)


def fits_base(plan: GgufPlan, adapter: Adapter | None) -> bool:
    """Says whether the adapter's file is enough beside the base. New tokens need a template too."""
    if adapter is None or adapter.token_rows or adapter.tables:
        return False
    try:
        _changed_tensors(plan, adapter)
    except InputError:
        return False
    return True


def _layers(adapter: Adapter) -> list[str]:
    return sorted({*adapter.factors, *adapter.token_rows})


def _changed_tensors(plan: GgufPlan, adapter: Adapter) -> list[TensorLayout]:
    """Refuses an adapter that llama.cpp would not apply."""
    if shares_experts(plan.model.config):
        raise InputError("There is no adapter file for experts that were upcycled. Export with --to gguf.")
    if plan.shape.tied and {_EMBEDDING, "lm_head"} & set(_layers(adapter)):
        raise InputError(
            "The adapter changes an embedding that is also the head, which llama.cpp cannot apply to a base. "
            "Export it with --to gguf."
        )
    names = {f"{layer}.weight" for layer in _layers(adapter)}
    changed = [tensor for tensor in plan.layout.tensors if any(x.name in names for x in tensor.pieces)]
    _check_is_applied(plan, changed)
    return changed


def _check_is_applied(plan: GgufPlan, changed: Sequence[TensorLayout]) -> None:
    layers = {(piece.name.split(".")[-2], piece.slot.adapts) for tensor in changed for piece in tensor.pieces}
    refused = sorted({name for name, adapts in layers if not adapts})
    others = sorted({name for name, _ in layers if name.endswith("proj")} - {*refused})
    if refused:
        advice = f", or train with --lora_target_modules {' '.join(others)}" if others else ""
        raise InputError(
            f"llama.cpp's {plan.architecture.name} cannot apply an adapter to {', '.join(refused)}. "
            f"Export the merged model with --to gguf{advice}."
        )


def _change(plan: GgufPlan, adapter: Adapter, layer: str) -> Factors:
    shape, factors = plan.layout.shapes.get(f"{layer}.weight"), adapter.factors.get(layer)
    if shape is None or (factors and (len(factors[1]), factors[0].shape[1]) != shape):
        raise InputError(f"The adapter's layer {layer} does not fit {plan.model.name}. Is it the right base?")
    parts = [(factors[0].float(), factors[1].float())] if factors else []
    if layer in adapter.token_rows:
        ids = torch.tensor(adapter.token_ids)
        change = adapter.token_rows[layer].float() - dense(plan.model.weights[f"{layer}.weight"][ids])
        parts.append((change / adapter.scale, torch.nn.functional.one_hot(ids, shape[0]).T.float()))
    return torch.cat([a for a, _ in parts]), torch.cat([b for _, b in parts], dim=1)


def _factors(tensor: TensorLayout, changes: Mapping[str, Factors]) -> Factors:
    """Pieces that lie one above the other add their ranks, and experts are stacked at the largest rank."""
    experts = []
    for pieces in tensor.experts:
        a, b = zip(*(_of_piece(piece, changes) for piece in pieces), strict=True)
        experts.append((torch.cat(a), torch.block_diag(*b)))
    if tensor.pieces[0].expert is None:
        return experts[0]
    stacked_a = pad_sequence([a for a, _ in experts], batch_first=True)
    return stacked_a, pad_sequence([b.T for _, b in experts], batch_first=True).mT


def _of_piece(piece: Piece, changes: Mapping[str, Factors]) -> Factors:
    rows, columns = piece.whole_shape
    a, b = changes.get(piece.name) or (torch.zeros(0, columns), torch.zeros(rows, 0))
    return a if piece.columns is None else a[:, piece.columns], b if piece.rows is None else b[piece.rows]
