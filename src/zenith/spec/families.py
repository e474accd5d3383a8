"""The model families of our own decoder. A family is a row in this table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    architecture: str  # transformers' class
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what a config.json may leave out
    qkv_bias: bool = False  # always, whatever the config says
    qk_norm: bool = False
    sandwich_norm: bool = False  # the output of attention and of the MLP is normalised too
    norm_offset: float = 0.0  # a norm multiplies by weight + offset
    scaled_embedding: bool = False  # by sqrt(hidden size)


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES: Mapping[str, Family] = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": Family("Qwen2ForCausalLM", {**_QWEN, "use_sliding_window": False}, qkv_bias=True),
    "qwen3": Family(
        "Qwen3ForCausalLM", {**_QWEN, "use_sliding_window": False, "head_dim": 128}, qk_norm=True
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 256,
            "rope_theta": 1_000_000.0,
            "rope_local_base_freq": 10_000.0,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "tie_word_embeddings": True,
        },
        qk_norm=True,
        sandwich_norm=True,
        norm_offset=1.0,
        scaled_embedding=True,
    ),
}
