"""Recipes that start from random weights, small enough to train in a moment."""

from zenith import Recipe

SHAPE = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 384,
    "max_position_embeddings": 64,
}


def from_scratch(shape=None, **settings):
    """On mock data, unless it is given train_data."""
    data = {} if "train_data" in settings else {"mock_data": True}
    return Recipe(architecture=SHAPE | (shape or {}), device="cpu", **data | settings)
