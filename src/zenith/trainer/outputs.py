"""Writes what a finished run hands back."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from zenith.config.errors import InputError
from zenith.config.exports import card_beside
from zenith.config.shape import is_of_expert, shares_experts
from zenith.formats import eq_files, gpt_oss
from zenith.formats.gguf.architectures import architecture_for
from zenith.formats.gguf.hyperparameters import architecture_keys
from zenith.formats.gguf.lora import fits_base
from zenith.formats.gguf.tokenizer_out import tokenizer_rules
from zenith.formats.gguf.writer import GgufPlan, NoGgufError, plan_gguf
from zenith.formats.huggingface import write_model
from zenith.formats.merge import merged
from zenith.formats.ollama.modelfile import modelfile
from zenith.formats.peft import write_adapter
from zenith.formats.stored import StoredModel
from zenith.kernels.cpu.allocator import release_freed_memory
from zenith.runs.folder import RunFolder
from zenith.runs.ownership import first_foreign, remove_output, writing
from zenith.runs.summary import Export
from zenith.trainer.export_judge import ExportJudge, write_gguf

logger = logging.getLogger(__name__)

# Rounding to bf16 takes back part of a small update, so it waits until f32's size would be the greater harm.
_MOST_PARAMETERS_IN_F32 = 3_500_000_000


@dataclass(frozen=True)
class Outputs:
    names: Sequence[str] = ()  # in the run folder
    gguf: Export | None = None
    rounded: Path | None = None  # the merged model, where it has fewer bits than the trained one
    fits_gguf_base: bool = False


def announce_obstacles(base: StoredModel) -> None:
    """Says before a run starts that llama.cpp or Ollama could not run its result."""
    if base.gguf_metadata:
        try:
            _modelfile(plan_gguf(base), 0)
        except NoGgufError as error:
            raise InputError(f"{base.name} could not be written back to GGUF: {error.reason}.") from None
        return
    try:  # these two can refuse, and a whole plan would delay the start by up to a second
        architecture_keys(*architecture_for(base.config, None), base.config)
        tokenizer_rules(base.tokenizer)
    except InputError as reason:
        logger.warning("The result cannot be exported to GGUF or Ollama: %s.", reason)


def write_outputs(
    result: StoredModel, run: RunFolder, trained_length: int, export_judge: ExportJudge | None
) -> Outputs:
    release_freed_memory()  # the base's mapped pages could not use the holes that the steps have left
    adapter = []
    if result.adapter is not None:
        with writing(run.adapter, "train") as folder:
            write_adapter(result, folder)
        adapter = [run.adapter.name]
    if adapter and (reason := _against_merging(result, run)):
        logger.warning("The merged model %s, so it is left to `zenith export`.", reason)
        _remove_merged(run)
        return Outputs(adapter)
    if not result.gguf_metadata:
        with writing(run.final_model, "train") as folder:
            write_model(merged(result), folder, merged_dtype(result))
        is_exact = merged_dtype(result) == torch.float32
        return Outputs([*adapter, run.final_model.name], rounded=None if is_exact else run.final_model)
    plan = plan_gguf(merged(result))
    with writing(run.gguf, "train", [eq_files.beside(run.gguf)]) as file:
        gguf = write_gguf(plan, file, None, export_judge)
        eq_files.write_heads(result.eq, eq_files.beside(file))
    names = [*adapter, run.gguf.name, run.modelfile.name]
    if first_foreign(run.modelfile, "train"):  # it names model.gguf, so it serves the new one too
        logger.warning("%s stays as it is, as Zenith has no record of writing it so.", run.modelfile)
    elif instructions := _modelfile(plan, trained_length):
        with writing(run.modelfile, "train") as file:
            file.write_text(instructions, encoding="utf-8")
    else:
        remove_output(run.modelfile, "train")
        names.remove(run.modelfile.name)
    return Outputs(names, gguf, run.gguf, fits_base(plan, result.adapter))


def _against_merging(result: StoredModel, run: RunFolder) -> str | None:
    if shares_experts(result.config):
        return "has a copy of the MLP for each expert"
    experts_train = not result.adapter or any(map(is_of_expert, result.adapter.factors))
    too_large = (
        final_model_bytes(result, _parameters(result), experts_train) > shutil.disk_usage(run.path).free
    )
    return "may not fit the disk" if too_large else None


def _modelfile(plan: GgufPlan, trained_length: int) -> str | None:
    try:
        return modelfile(plan, trained_length)
    except InputError as error:
        logger.warning("The run has no Modelfile. %s", error)
        return None


def merged_dtype(model: StoredModel) -> torch.dtype:
    return _dtype_for(_parameters(model))


def final_model_bytes(base: StoredModel, parameters: int, experts_train: bool = True) -> int:
    """Returns the size of the merged model. A GGUF is counted as q8_0, though it may turn out smaller."""
    if base.gguf_metadata:
        return plan_gguf(base).size("q8_0")
    packed = 0 if experts_train else gpt_oss.weights_in_mxfp4(base)
    return (parameters - packed) * _dtype_for(parameters).itemsize + int(packed * gpt_oss.MXFP4_BITS / 8)


def _parameters(model: StoredModel) -> int:
    return sum(map(math.prod, model.weights.shapes.values()))


def _dtype_for(parameters: int) -> torch.dtype:
    return torch.float32 if parameters <= _MOST_PARAMETERS_IN_F32 else torch.bfloat16


def remove_outputs(run: RunFolder) -> None:
    """Removes the outputs of an earlier end of this run, which its checkpoints can make again."""
    remove_output(run.adapter, "train")
    _remove_merged(run)


def _remove_merged(run: RunFolder) -> None:
    for output in (run.final_model, run.gguf, eq_files.beside(run.gguf)):
        remove_output(output, "train")
    for text in (run.modelfile, card_beside(run.gguf)):
        if not first_foreign(text, "train"):
            remove_output(text, "train")
