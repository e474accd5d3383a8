"""PEFT's adapter folder, in and out.

An adapter on experts has the same files under a `peft_type` of our own. PEFT would apply only a part of it,
and this way refuses it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from zenith.formats import eq_files
from zenith.formats.four_bits import KIND, in_four_bits
from zenith.formats.huggingface import read_json, read_tokenizer, write_json, write_tokenizer
from zenith.formats.stored import StoredModel
from zenith.formats.tensor_files import read_shapes, read_tensor, write_tensors
from zenith.formats.upcycling import upcycled
from zenith.formats.vocabulary import with_rows_for
from zenith.model.adapter import Adapter
from zenith.runs.atomic import whole_folder
from zenith.spec.errors import InputError
from zenith.spec.shape import ROUTER, is_of_expert, shape_of, width_of

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_GENERATION = "generation_config.json"
_BASE = "zenith_base.json"  # there only if the base was rounded as it loaded, which PEFT cannot record
_PREFIX = "base_model.model."
_A, _B, _ROWS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"
_ON_EXPERTS = {"peft_type": "ZENITH_EXPERTS", "version": 1}
_FOUR_BITS = {"version": 1, "quantization": KIND.name}
_BEYOND_PLAIN_LORA = (
    *("use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias"),
    *("layer_replication", "target_parameters", "alora_invocation_tokens"),
)


def read_base(folder: Path) -> tuple[str, str | None]:
    """The name and revision of the model that the adapter was trained on."""
    config = read_json(folder / CONFIG)
    if not config.get("base_model_name_or_path"):
        raise InputError(f"{folder / CONFIG} names no base model. Set its base_model_name_or_path.")
    return config["base_model_name_or_path"], config.get("revision")


def put_on(base: StoredModel, folder: Path) -> StoredModel:
    """The base with the folder's adapter, and with the tokenizer and stop tokens that were saved with it."""
    adapter = _read_adapter(folder)
    if (folder / _BASE).exists():
        if read_json(folder / _BASE) != _FOUR_BITS:
            raise InputError(f"{folder / _BASE} is damaged, or from a newer Zenith. Upgrade Zenith.")
        base = in_four_bits(base)
    if adapter.routers:
        base = _upcycled_for(adapter, base, folder)
    generation = (
        read_json(folder / _GENERATION) if (folder / _GENERATION).exists() else base.generation_config
    )
    tokenizer = read_tokenizer(folder) or base.tokenizer
    eq = eq_files.read_heads(eq_files.inside(folder), width_of(base.config))
    adapted = replace(base, adapter=adapter, tokenizer=tokenizer, generation_config=generation, eq=eq)
    return with_rows_for(adapted, adapter.token_ids)


def write_adapter(stored: StoredModel, folder: Path) -> None:
    adapter = stored.adapter
    assert adapter is not None
    tensors = {_PREFIX + name + _ROWS: rows for name, rows in adapter.token_rows.items()}
    tensors |= {f"{_PREFIX}{name}.weight": weight for name, weight in adapter.routers.items()}
    for name, (a, b) in adapter.factors.items():
        tensors |= {_PREFIX + name + _A: a, _PREFIX + name + _B: b}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": stored.name,
        "revision": stored.revision,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha == int(adapter.alpha) else adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": _target_modules(stored, adapter),
        "fan_in_fan_out": adapter.transposed,
        "trainable_token_indices": dict.fromkeys(adapter.token_rows, adapter.token_ids) or None,
        "bias": "none",
        "inference_mode": True,
        **_expert_keys(stored, adapter),
    }
    with whole_folder(folder) as scratch:
        write_tensors(scratch / WEIGHTS, tensors)
        write_json(scratch / CONFIG, config)
        write_json(scratch / _GENERATION, stored.generation_config)
        write_tokenizer(stored.tokenizer, scratch)
        eq_files.write_heads(stored.eq, eq_files.inside(scratch))
        if stored.quantized == "on_load":
            write_json(scratch / _BASE, _FOUR_BITS)


def _expert_keys(stored: StoredModel, adapter: Adapter) -> dict[str, Any]:
    shape = shape_of(stored.config)
    if not (shape and shape.experts and any(map(is_of_expert, adapter.factors))):
        return {}
    counts = {"num_experts": shape.experts.count, "moe_top_k": shape.experts.top_k}
    kinds = sorted({name.rpartition(".")[2] for name in adapter.factors})
    return _ON_EXPERTS | {"target_modules": kinds} | (counts if shape.experts.shared else {})


def _upcycled_for(adapter: Adapter, base: StoredModel, folder: Path) -> StoredModel:
    config = read_json(folder / CONFIG)
    count, top_k = config.get("num_experts"), config.get("moe_top_k")
    if not (isinstance(count, int) and isinstance(top_k, int)):
        raise InputError(f"{folder / CONFIG} lacks num_experts or moe_top_k. Restore the original file.")
    base = upcycled(base, count, top_k, shared=True, seed=0)
    routers = {name: size for name, size in base.weights.shapes.items() if name.endswith(ROUTER)}
    if routers != {f"{name}.weight": tuple(weight.shape) for name, weight in adapter.routers.items()}:
        raise InputError(f"The routers in {folder} do not fit {base.name}. Is it the right base?")
    return base


def _target_modules(stored: StoredModel, adapter: Adapter) -> list[str]:
    """Short names such as q_proj, where those pick exactly the adapted layers."""
    kinds = {name.rpartition(".")[2] for name in adapter.factors}
    layers = (name.removesuffix(".weight") for name in stored.weights if name.endswith(".weight"))
    picked = {name for name in layers if name.rpartition(".")[2] in kinds}
    return sorted(kinds if picked == adapter.factors.keys() else adapter.factors)


def _read_adapter(folder: Path) -> Adapter:
    config = read_json(folder / CONFIG)
    _check_is_plain_lora(folder, config)
    file = folder / WEIGHTS
    if not file.exists():
        raise InputError(f"{folder} has no {WEIGHTS}. Zenith reads safetensors weights, and no pickled ones.")
    tensors = {
        name.removeprefix(_PREFIX): read_tensor(file, name).float().clone() for name in read_shapes(file)
    }
    layers = [
        name.removesuffix(_A)
        for name in tensors
        if name.endswith(_A) and name.removesuffix(_A) + _B in tensors
    ]
    factors = {name: (tensors.pop(name + _A), tensors.pop(name + _B)) for name in layers}
    rows = {name.removesuffix(_ROWS): tensors.pop(name) for name in list(tensors) if name.endswith(_ROWS)}
    names = [name for name in tensors if name.endswith(ROUTER) and _ON_EXPERTS.items() <= config.items()]
    routers = {name.removesuffix(".weight"): tensors.pop(name) for name in names}
    if tensors:
        raise InputError(
            f"{file} holds {min(tensors)}, which is not part of a plain LoRA adapter. "
            "Merge the adapter with PEFT, and give Zenith the merged model."
        )
    rank = int(config.get("r", 8))
    alpha = float(config.get("lora_alpha", 8)) * (math.sqrt(rank) if config.get("use_rslora") else 1)
    dropout, transposed = float(config.get("lora_dropout") or 0), bool(config.get("fan_in_fan_out"))
    return Adapter(rank, alpha, factors, _token_ids(folder, config), rows, dropout, transposed, routers)


def _token_ids(folder: Path, config: Mapping[str, Any]) -> tuple[int, ...]:
    indices = config.get("trainable_token_indices") or []
    per_table = {tuple(ids) for ids in (indices.values() if isinstance(indices, dict) else [indices])}
    if len(per_table) > 1:
        raise InputError(f"{folder} trains different tokens in different layers. Merge it with PEFT first.")
    return per_table.pop()


def _check_is_plain_lora(folder: Path, config: Mapping[str, Any]) -> None:
    features = [key for key in _BEYOND_PLAIN_LORA if config.get(key)]
    if config.get("peft_type") == _ON_EXPERTS["peft_type"]:
        if config.get("version") != _ON_EXPERTS["version"]:
            raise InputError(f"The adapter in {folder} is from a newer Zenith. Upgrade Zenith.")
    elif config.get("peft_type") != "LORA":
        features.insert(0, f"peft_type {config.get('peft_type')}")
    if features:
        raise InputError(
            f"The adapter in {folder} uses {features[0]}, and Zenith reads plain LoRA. "
            "Merge the adapter with PEFT, and give Zenith the merged model."
        )
