"""Turns a stored model into one that runs, reading a tensor at a time."""

import logging

import torch
from torch import nn

from zenith.formats.foreign import build_module, hollow_module
from zenith.formats.stored import StoredModel
from zenith.kernels.plain import Kernels
from zenith.kernels.quantized import QuantizedTensor, dense
from zenith.model.adapter import attach
from zenith.model.decoder import Decoder
from zenith.model.eq_adapter import EqAdapter
from zenith.model.language_model import LanguageModel
from zenith.model.linear import Linear
from zenith.model.vocabulary import TokenTable
from zenith.spec.errors import InputError
from zenith.spec.shape import ModelShape, shape_of

logger = logging.getLogger(__name__)


def load_model(stored: StoredModel, kernels: Kernels) -> LanguageModel:
    """For inference: the frozen base with its adapter on."""
    model = load_base(stored, kernels, trainable=False)
    if stored.adapter is not None:
        attach(model, stored.adapter)
    if stored.eq is not None:
        model.eq_adapter = EqAdapter(stored.eq, kernels.device)
    return model.requires_grad_(False)


def load_base(
    stored: StoredModel, kernels: Kernels, *, trainable: bool, hollow: bool = False
) -> LanguageModel:
    """Frozen weights that are quantised stay so. A `hollow` model has its matrices on the meta device."""
    if shape := shape_of(stored.config):
        return _load_decoder(stored, shape, kernels, trainable, hollow).requires_grad_(trainable)
    kind = stored.config["model_type"]
    if kernels.fp8:
        raise InputError(
            f"mixed_precision is fp8, but this {kind} model runs through transformers' own module, "
            "which has no FP8 here. Pass --mixed_precision bf16."
        )
    logger.warning("This %s model runs through transformers' own module, a sample at a time.", kind)
    return (_hollow_foreign if hollow else _load_foreign)(stored, kernels, trainable).requires_grad_(
        trainable
    )


def _dtype(kernels: Kernels, trainable: bool) -> torch.dtype:
    """Weights that train are f32, since bf16 would round small updates away."""
    return torch.float32 if trainable else kernels.dtype


def _load_decoder(
    stored: StoredModel, shape: ModelShape, kernels: Kernels, trainable: bool, hollow: bool
) -> Decoder:
    model = Decoder(kernels, shape)
    sizes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for name in sorted(sizes.keys() | stored.weights.keys()):
        if sizes.get(name) != (found := stored.weights.shapes.get(name)):
            raise InputError(
                f"The weights of {stored.name} do not match its config: {name} is {found or 'missing'}, "
                f"and should be {sizes.get(name) or 'absent'}."
            )
    for name, size in sizes.items():
        owner, _, attribute = name.rpartition(".")
        layer = model.get_submodule(owner)
        is_multiplied = isinstance(layer, Linear | TokenTable) and len(size) == 2  # the rest works in f32
        if hollow and is_multiplied:
            layer.weight = nn.Parameter(torch.empty(size, dtype=_dtype(kernels, trainable), device="meta"))
            continue
        weight = stored.weights[name]
        if isinstance(weight, QuantizedTensor) and is_multiplied and not trainable:
            delattr(layer, attribute)
            setattr(layer, attribute, weight.to(kernels.device))
        else:
            values = dense(weight, _dtype(kernels, trainable) if is_multiplied else torch.float32)
            setattr(layer, attribute, _like(getattr(layer, attribute), values.to(kernels.device, copy=True)))
    return model


def _like(blank: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(values) if isinstance(blank, nn.Parameter) else values


def _load_foreign(stored: StoredModel, kernels: Kernels, trainable: bool) -> LanguageModel:
    from zenith.model.foreign import ForeignModel  # imports transformers' modelling code, which is slow

    weights = dict(stored.weights) if stored.quantized and not trainable else {}
    blocks = {name: weight for name, weight in weights.items() if isinstance(weight, QuantizedTensor)}
    model = ForeignModel(kernels, build_module(stored, _dtype(kernels, trainable), hollow=blocks))
    for name, weight in blocks.items():
        model.stand_in(name.removesuffix(".weight"), weight.to(kernels.device))
    return model.to(kernels.device)


def _hollow_foreign(stored: StoredModel, kernels: Kernels, trainable: bool) -> LanguageModel:
    from zenith.model.foreign import ForeignModel

    model = ForeignModel(kernels, hollow_module(stored, _dtype(kernels, trainable), kernels.device))
    for name in model.linear_names() if stored.quantized and not trainable else ():
        model.stand_in(name)
    return model
