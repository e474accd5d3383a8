"""The forms in which a model can be written for another program."""

from typing import Literal

Target = Literal["hf", "gguf", "gguf-lora", "ollama"]
Quant = Literal["q4_0", "q4_k_m", "q5_k_m", "q6_k", "q8_0", "f16", "bf16", "f32"]  # from the smallest
