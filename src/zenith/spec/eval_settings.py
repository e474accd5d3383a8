"""The settings of `zenith eval`."""

from typing import Literal

from pydantic import Field

from zenith.spec.recipe import MachineSettings
from zenith.spec.settings import Location


class EvalSettings(MachineSettings):
    model_path: Location
    """A run, an adapter, a model folder, a GGUF file, a hub name or ollama:NAME."""
    perplexity: Location | None = None
    """A text file. The perplexity on it is taken as llama-perplexity takes it."""
    max_seq_length: int | None = Field(default=None, ge=4)
    """The tokens in a chunk of that text. Default: 512, within the model's context."""
    limit: int | None = Field(default=None, ge=1)
    """Use only so many chunks. Default: all."""
    parity: Location | None = None
    """Another model with the same tokenizer, whose log-probs on that text are compared with this one's."""
    parity_precision: Literal["f32", "bf16"] | None = None
    """Compare the log-probs at this precision with those at f32."""
