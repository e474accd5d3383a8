"""The files of families that transformers computes. It alone knows how their names map to its modules."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from zenith.formats.stored import LazyWeights, StoredModel
from zenith.formats.tensor_files import SHARD_BYTES, in_shards, read_shapes, read_tensor, write_tensors
from zenith.kernels.quantized import Weight, dense
from zenith.spec.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def check_supported(name: str, config: Mapping[str, Any]) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    kind = config.get("model_type")
    masked = any(architecture.endswith("ForMaskedLM") for architecture in config.get("architectures") or ())
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or masked or config.get("is_encoder_decoder"):
        raise InputError(
            f"{name} is of type {kind}, which is not a causal language model that transformers knows. "
            "A newer transformers may know it; Zenith never runs a model's own code."
        )


def read_weights(folder: Path, files: Callable[[], list[Path]]) -> LazyWeights:
    """The module's parameters and buffers, by the names that they have there."""

    @cache
    def tensors() -> dict[str, Tensor]:
        from transformers import AutoModelForCausalLM

        for file in files():
            read_shapes(file)  # names a damaged one
        try:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder, dtype="auto", use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"transformers cannot load {folder}: {first_line(error)}.") from error
        module, report = loaded
        if report["missing_keys"]:
            raise InputError(f"{folder} lacks the weight {min(report['missing_keys'])}. Download it again.")
        return untied_state(module)

    return LazyWeights(
        lambda: {name: tuple(x.shape) for name, x in tensors().items()}, lambda name: tensors()[name]
    )


def untied_state(module: "PreTrainedModel") -> dict[str, Tensor]:
    tied = dict(module.named_parameters(remove_duplicate=False)).keys() - dict(module.named_parameters())
    return {name: tensor for name, tensor in module.state_dict().items() if name not in tied}


def new_module(keys: Mapping[str, Any]) -> "PreTrainedModel":
    """With the weights that its family starts from, on the default device."""
    kind, config = _class_and_config(keys)
    try:
        module: PreTrainedModel = kind(config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"transformers cannot build this {keys['model_type']}: {first_line(error)}."
        ) from error
    return module


def linear_names(stored: StoredModel) -> list[str]:
    """The plain linear layers but the head, found without reading a weight."""
    from transformers.pytorch_utils import Conv1D

    with torch.device("meta"):
        module = new_module(stored.config)
    head = module.get_output_embeddings()
    kinds = torch.nn.Linear, Conv1D
    return [name for name, layer in module.named_modules() if type(layer) in kinds and layer is not head]


def build_module(stored: StoredModel, dtype: torch.dtype, hollow: Container[str] = ()) -> "PreTrainedModel":
    """The `hollow` weights are not read and take no memory, for a caller that replaces their layers."""

    def read(name: str) -> Tensor:
        if name in hollow:
            return torch.zeros((), dtype=dtype).expand(stored.weights.shapes[name])
        return _converted(stored.weights[name], dtype)

    kind, config = _class_and_config(stored.config)
    tensors = {name: read(name) for name in stored.weights}
    module: PreTrainedModel = kind.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)
    return module


def hollow_module(stored: StoredModel, dtype: torch.dtype, device: torch.device) -> "PreTrainedModel":
    """With its matrices on the meta device, and its vectors and buffers on `device`."""
    with torch.device("meta"):
        matrices = {name for name, x in new_module(stored.config).named_parameters() if x.ndim > 1}
    module = build_module(stored, dtype, hollow=matrices)
    empty = {id(x): torch.nn.Parameter(x.to("meta")) for x in module.parameters() if x.ndim > 1}
    for layer in module.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, empty.get(id(weight), weight))
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, buffer.to(device))
    return module


def _class_and_config(keys: Mapping[str, Any]) -> tuple[Any, Any]:
    """Its own dropout is off: that draws on a generator, and a step must depend on its samples alone."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    config = AutoConfig.for_model(**keys)
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if kind.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    for key, value in config.get_text_config().to_dict().items():
        if isinstance(value, float) and ("drop" in key or "jitter" in key):
            setattr(config.get_text_config(), key, 0.0)
    return kind, config


def write_weights(stored: StoredModel, folder: Path, dtype: torch.dtype) -> None:
    """transformers saves only a whole module, so its tensors wait in mapped files and not in memory."""
    try:
        with TemporaryDirectory(dir=folder) as waiting:
            homes: dict[str, Path] = {}
            for shard in in_shards((name, _converted(x, dtype)) for name, x in stored.weights.items()):
                file = Path(waiting) / str(len(homes))
                write_tensors(file, shard)
                homes |= dict.fromkeys(shard, file)
            mapped = LazyWeights(lambda: stored.weights.shapes, lambda name: read_tensor(homes[name], name))
            module = build_module(replace(stored, weights=mapped), dtype)
            module.save_pretrained(folder, max_shard_size=SHARD_BYTES)
    except SafetensorError as error:
        raise OSError(first_line(error)) from error
    for file in folder.glob("*.safetensors"):
        file.chmod((folder / "config.json").stat().st_mode)  # safetensors ignores the umask


def _converted(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight if isinstance(weight, Tensor) and not weight.is_floating_point() else dense(weight, dtype)
