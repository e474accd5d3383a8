"""The model under training. The method is chosen here, and nothing after it asks which."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from zenith.api.preparation import Preparation
from zenith.formats.loading import load_base
from zenith.formats.stored import LazyWeights, StoredModel, stop_ids
from zenith.kernels.plain import Kernels
from zenith.model.adapter import Adapter, attach, new_adapter, select_layers
from zenith.model.language_model import LanguageModel
from zenith.model.new_tokens import borrowed_rows, copy_rows, untrained_tokens, with_token_rows
from zenith.spec.shape import vocabulary_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trainee:
    model: LanguageModel
    stored: StoredModel  # a view of the model's weights as they are at any moment, ready to be written


def load_trainee(prepared: Preparation, kernels: Kernels) -> Trainee:
    recipe, base = prepared.recipe, prepared.base
    model = load_base(base, kernels, trainable=not recipe.adapts)
    if recipe.gradient_checkpointing:
        model.checkpoint_layers()
    rows = vocabulary_of(base.config) or len(base.tokenizer)
    stops = [token for token in stop_ids(base) if token < rows] if prepared.corpus.has_chats else []
    origins = borrowed_rows(model, stops)
    if recipe.adapts:
        return Trainee(model, replace(base, adapter=attach(model, _first_adapter(prepared, model, origins))))
    copy_rows(model, origins)
    trained = model.trainable()
    weights = LazyWeights(
        lambda: base.weights.shapes,
        lambda name: trained[name].detach().cpu() if name in trained else base.weights[name],
    )
    return Trainee(model, replace(base, weights=weights))


def _first_adapter(prepared: Preparation, model: LanguageModel, origins: Mapping[int, int]) -> Adapter:
    recipe, corpus, adapter = prepared.recipe, prepared.corpus, prepared.base.adapter
    if adapter is None:
        assert recipe.lora_r is not None and recipe.lora_alpha is not None
        layers = select_layers(model.linear_names(), recipe.lora_target_modules)
        adapter = new_adapter(model, layers, recipe.lora_r, recipe.lora_alpha, recipe.seed)
    # LoRA alone cannot teach a model to write a token whose rows it never trained.
    unseen = corpus.marker_ids if corpus.new_template else untrained_tokens(model, corpus.marker_ids)
    if unseen:
        tokens = " ".join(corpus.tokenizer.convert_ids_to_tokens(list(unseen)))
        logger.warning("The base model has not learnt %s, so their rows train with the adapter.", tokens)
    return replace(with_token_rows(adapter, model, unseen, origins), dropout=recipe.lora_dropout)
