"""Hugging Face's model folder, in and out. No code of the model's is run, and nothing is unpickled."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from zenith.formats import eq_files, expert_names, foreign, hub
from zenith.formats.stored import LazyWeights, StoredModel
from zenith.formats.tensor_files import checksum, in_shards, read_shapes, read_tensor, write_tensors
from zenith.kernels.quantized import Weight, dense
from zenith.runs.atomic import whole_folder
from zenith.spec.errors import InputError, first_line
from zenith.spec.shape import ModelShape, is_of_expert, rope_keys, shape_of, width_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

CONFIG = "config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def read_model(folder: Path, name: str, revision: str | None = None) -> StoredModel:
    """With a `revision`, `folder` is the hub's cache of `name`, and its weights are fetched on first use."""
    config = read_json(folder / CONFIG)
    if config.get("quantization_config"):
        method = config["quantization_config"].get("quant_method", "another library")
        raise InputError(
            f"{name} is quantised by {method}, which Zenith cannot read. Use the original model."
        )
    if shape_of(config) is None:
        foreign.check_supported(name, config)
    tokenizer = read_tokenizer(folder)
    if tokenizer is None:
        raise InputError(f"{name} has no tokenizer. Put its tokenizer.json beside config.json.")

    @cache
    def files() -> list[Path]:
        names = (
            sorted(set(read_json(folder / _INDEX)["weight_map"].values()))
            if (folder / _INDEX).exists()
            else [_WEIGHTS]
        )
        if revision is not None and not all((folder / file).exists() for file in names):
            logger.info("Downloading the weights of %s", name)
            hub.fetch(name, revision, names)
        if missing := [file for file in names if not (folder / file).is_file()]:
            raise InputError(
                f"{name} has no {missing[0]}. Zenith reads safetensors weights, and no pickled ones."
            )
        return [folder / file for file in names]

    @cache
    def fingerprint() -> str:
        described = {key: value for key, value in config.items() if key != "transformers_version"}
        return hashlib.sha256(
            json.dumps([described, *map(checksum, files())], sort_keys=True).encode()
        ).hexdigest()

    shape = shape_of(config)
    weights = _our_weights(files, shape) if shape else foreign.read_weights(folder, files)
    generation = folder / "generation_config.json"
    generation_config = read_json(generation) if generation.exists() else {}
    eq = eq_files.read_heads(eq_files.inside(folder), width_of(config))
    return StoredModel(name, config, generation_config, tokenizer, weights, fingerprint, revision, eq=eq)


def write_model(stored: StoredModel, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Streams a model that has no adapter left on it. The folder appears whole or not at all."""
    assert stored.adapter is None
    config = {key: value for key, value in stored.config.items() if key != "torch_dtype"}
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
    with whole_folder(folder) as scratch:
        if shape := shape_of(config):
            config |= {"architectures": [shape.family.architecture], **rope_keys(shape)}
            _write_weights(_as_in_files(stored.weights, shape), scratch, dtype)
        else:
            foreign.write_weights(stored, scratch, dtype)
        write_json(scratch / CONFIG, config)
        generation = {
            key: value for key, value in stored.generation_config.items() if key != "_from_model_config"
        }
        write_json(scratch / "generation_config.json", generation)
        write_tokenizer(stored.tokenizer, scratch)
        eq_files.write_heads(stored.eq, eq_files.inside(scratch))


def read_tokenizer(folder: Path) -> "PreTrainedTokenizerBase | None":
    from transformers import AutoTokenizer  # takes seconds, and a wrong path should not wait for it

    if not any((folder / name).exists() for name in _VOCABULARIES):
        return None
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises plain Exceptions
        raise InputError(f"The tokenizer in {folder} cannot be loaded: {first_line(error)}.") from error
    return tokenizer


def write_tokenizer(tokenizer: "PreTrainedTokenizerBase", folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # a failed write included
        raise OSError(f"the tokenizer cannot be saved: {first_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _our_weights(files: Callable[[], list[Path]], shape: ModelShape) -> LazyWeights:
    homes: dict[str, Path] = {}

    def find_shapes() -> dict[str, tuple[int, ...]]:
        shapes = {}
        for file in files():
            for name, size in read_shapes(file).items():
                if not name.endswith("rotary_emb.inv_freq") and not (shape.tied and name == "lm_head.weight"):
                    homes[name], shapes[name] = file, size
        return shapes

    weights = LazyWeights(find_shapes, lambda name: read_tensor(homes[name], name))
    return expert_names.from_files(weights, shape.family.experts) if shape.family.experts else weights


def _as_in_files(weights: LazyWeights, shape: ModelShape) -> LazyWeights:
    if shape.family.experts is None or shape.experts is None:
        return weights
    return expert_names.for_files(weights, shape.family.experts, shape.experts.count)


def _written(name: str, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    """A balance bias stays f32, as in transformers: its steps are smaller than bf16's rounding."""
    values = dense(weight, torch.float32 if name.endswith("balancing_biases") else dtype)
    return values.clone() if is_of_expert(name) else values  # safetensors refuses tensors that share memory


def _write_weights(weights: LazyWeights, folder: Path, dtype: torch.dtype) -> None:
    shards: list[list[str]] = []
    size = 0
    for shard in in_shards((name, _written(name, weight, dtype)) for name, weight in weights.items()):
        write_tensors(folder / str(len(shards)), shard)
        shards.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    if len(shards) == 1:
        (folder / "0").rename(folder / _WEIGHTS)
        return
    homes: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        homes |= dict.fromkeys(names, file)
    write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": homes})
