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
from zenith.model.language_model import LanguageModel
from zenith.spec.errors import InputError
from zenith.spec.shape import ModelShape, shape_of

logger = logging.getLogger(__name__)


def load_model(stored: StoredModel, kernels: Kernels) -> LanguageModel:
    """For inference: the frozen base with its adapter on."""
    model = load_base(stored, kernels, trainable=False)
    if stored.adapter is not None:
        attach(model, stored.adapter)
    return model.requires_grad_(False)


def load_base(
    stored: StoredModel, kernels: Kernels, *, trainable: bool, hollow: bool = False
) -> LanguageModel:
    """Frozen weights that are quantised stay so. A `hollow` model has its matrices on the meta device."""
    if shape := shape_of(stored.config):
        return _load_decoder(stored, shape, kernels, trainable, hollow).requires_grad_(trainable)
    kind = stored.config["model_type"]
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
    sizes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for name in sorted(sizes.keys() | stored.weights.keys()):
        if sizes.get(name) != (found := stored.weights.shapes.get(name)):
            raise InputError(
                f"The weights of {stored.name} do not match its config: {name} is {found or 'missing'}, "
                f"and should be {sizes.get(name) or 'absent'}."
            )
    for name, size in sizes.items():
        is_left = hollow and len(size) > 1
        weight = torch.empty(size, device="meta") if is_left else stored.weights[name]
        owner, _, attribute = name.rpartition(".")
        layer = model.get_submodule(owner)
        if isinstance(weight, QuantizedTensor) and not trainable:
            delattr(layer, attribute)
            setattr(layer, attribute, weight.to(kernels.device))
        else:
            values = dense(weight, _dtype(kernels, trainable) if len(size) == 2 else torch.float32)
            setattr(
                layer, attribute, nn.Parameter(values if is_left else values.to(kernels.device, copy=True))
            )
    return model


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
