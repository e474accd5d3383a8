"""Writes what a finished run hands back."""

import math

import torch

from zenith.formats.huggingface import write_model
from zenith.formats.merge import merged
from zenith.formats.peft import write_adapter
from zenith.formats.stored import StoredModel
from zenith.runs.atomic import remove_folder
from zenith.runs.folder import RunFolder

# Rounding to bf16 takes back part of a small update, so it waits until f32's size would be the greater harm.
_MOST_PARAMETERS_IN_F32 = 3_500_000_000


def write_outputs(result: StoredModel, run: RunFolder) -> list[str]:
    """Returns their names in the run folder."""
    written = []
    if result.adapter is not None:
        write_adapter(result, run.adapter)
        written.append(run.adapter.name)
    parameters = sum(map(math.prod, result.weights.shapes.values()))
    dtype = torch.float32 if parameters <= _MOST_PARAMETERS_IN_F32 else torch.bfloat16
    write_model(merged(result), run.final_model, dtype)
    return [*written, run.final_model.name]


def remove_outputs(run: RunFolder) -> None:
    """Those of an earlier end of this run, which its checkpoints can make again."""
    remove_folder(run.final_model)
    remove_folder(run.adapter)
