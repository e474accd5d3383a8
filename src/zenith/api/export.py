"""`export`: writes a model for another program, and measures what the writing cost."""

import logging
from os import PathLike, fspath
from pathlib import Path

from zenith.api.finished_run import FinishedRun, open_run, run_behind
from zenith.api.outputs import merged_dtype
from zenith.api.requantising import Yardstick, write_gguf
from zenith.formats import eq_files
from zenith.formats.gguf.container import FLOATS
from zenith.formats.gguf.lora import write_lora
from zenith.formats.gguf.mix import FILE_TYPES
from zenith.formats.gguf.writer import GgufPlan, plan_gguf
from zenith.formats.huggingface import CONFIG, write_model
from zenith.formats.merge import merged
from zenith.formats.ollama.modelfile import MODELFILE_NAME, WEIGHTS_NAME, modelfile
from zenith.formats.source import open_adapter, open_model
from zenith.formats.stored import StoredModel, stop_ids
from zenith.runs.atomic import whole_folder
from zenith.runs.folder import RunFolder
from zenith.runs.summary import ENOUGH_KEPT, Export
from zenith.spec.errors import InputError, RunError, first_line
from zenith.spec.exports import ExportSettings, Quant, Target
from zenith.spec.recipe import Device

logger = logging.getLogger(__name__)

_FLOAT_NAMES: dict[object, Quant] = {
    FLOATS[kind]: name for name, (_, kind) in FILE_TYPES.items() if kind in FLOATS
}
_EXPORTED_SUFFIXES = (".gguf", ".safetensors", ".json", ".jinja", ".model", f".{eq_files.FOLDER}")


def export(
    model: str | PathLike[str],
    *,
    to: Target,
    output: str | PathLike[str],
    quant: Quant | None = None,
    overwrite: bool = False,
    device: Device = "auto",
) -> Export:
    """Writes `model`, with its adapter merged in unless `to` is gguf-lora. Nothing partial gets the name.

    Where `model` is a run with held-out data, the result has the loss of what was written.
    """
    settings = ExportSettings(to=to, output=output, quant=quant, overwrite=overwrite, device=device)
    name, destination = fspath(model), Path(settings.output).expanduser().resolve()
    if to in ("hf", "gguf-lora") and settings.quant not in (None, *_FLOAT_NAMES.values()):
        raise InputError(f"quant cannot be {quant} for {to}. Use f32, f16 or bf16, or export --to gguf.")
    _check_destination(destination, settings, name)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        if to == "gguf-lora":
            return _write_adapter(name, destination, settings.quant or "f32")
        return _write_merged(name, destination, settings)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(
            f"{destination} cannot be written: {error.strerror}. Pass another --output."
        ) from None
    except OSError as error:
        raise RunError(f"Writing {destination} failed: {error.strerror or first_line(error)}.") from error


def _write_adapter(name: str, destination: Path, quant: Quant) -> Export:
    model = open_adapter(name)
    base = open_model(model.name, model.revision)
    if model.config.get("vocab_size") != base.config.get("vocab_size"):
        raise InputError(f"{name} adds tokens that its base has no rows for. Export it with --to gguf.")
    write_lora(plan_gguf(model), destination, quant)
    eq_files.write_heads(model.eq, eq_files.beside(destination))
    if model.quantized == "on_load":
        logger.warning(
            "The adapter trained on a 4-bit copy of its base, so on any other it differs a little."
        )
    if (base.tokenizer.chat_template, set(stop_ids(base))) != (
        model.tokenizer.chat_template,
        set(stop_ids(model)),
    ):
        logger.warning("An adapter file holds no chat template or stop token, and the base has other ones.")
    return Export(quant)


def _write_merged(name: str, destination: Path, settings: ExportSettings) -> Export:
    run = run_behind(name)
    source = open_run(run, settings.device) if run else FinishedRun(open_model(name), None, None)
    model = merged(source.model)
    if settings.to == "hf":
        written = _write_folder(model, destination, settings.quant, source.yardstick)
    elif settings.to == "gguf":
        written = _write_file(plan_gguf(model), destination, settings.quant, source)
        eq_files.write_heads(model.eq, eq_files.beside(destination))
    else:
        plan = plan_gguf(model)
        instructions = modelfile(plan, source.trained_length)
        with whole_folder(destination) as folder:
            written = _write_file(plan, folder / WEIGHTS_NAME, settings.quant, source)
            (folder / MODELFILE_NAME).write_text(instructions, encoding="utf-8")
            eq_files.write_heads(model.eq, eq_files.beside(folder / WEIGHTS_NAME))
    if written.kept is not None and written.kept < ENOUGH_KEPT:
        logger.warning(
            "In %s the model keeps only %.0f%% of the fine-tune's gain. Use a larger --quant.",
            written.quant,
            100 * max(written.kept, 0),
        )
    return written


def _write_folder(
    model: StoredModel, folder: Path, quant: Quant | None, yardstick: Yardstick | None
) -> Export:
    if (model.config.get("rope_parameters") or {}).get("rope_type") == "factors":
        raise InputError(
            f"{model.name} scales RoPE in a way that transformers lacks. Export it with --to gguf."
        )
    quant = quant or _FLOAT_NAMES[merged_dtype(model)]
    write_model(model, folder, FLOATS[FILE_TYPES[quant][1]])
    return yardstick.judge(folder, quant) if yardstick else Export(quant)


def _write_file(plan: GgufPlan, path: Path, quant: Quant | None, source: FinishedRun) -> Export:
    tuned = source.summary is not None or source.model.adapter is not None
    if quant is None and plan.model.gguf_metadata and not tuned:
        plan.write(path, None)
        return Export(None)
    if quant is None and source.summary and source.summary.gguf:
        quant = source.summary.gguf.quant  # the run has looked for the smallest already
    elif quant and FILE_TYPES[quant][1] not in FLOATS:
        _warn_of_rounding(plan, quant, tuned)
    return write_gguf(plan, path, quant, source.yardstick)


def _warn_of_rounding(plan: GgufPlan, quant: Quant, tuned: bool) -> None:
    if tuned and (plan.model.quantized or quant != "q8_0"):
        logger.warning(
            "Requantising to %s can erase a fine-tune, whose changes are smaller than the rounding. "
            "A larger --quant keeps more, and an adapter (--to gguf-lora) on the untouched base keeps all.",
            quant,
        )
    elif plan.model.quantized and not plan.is_already(quant):
        logger.warning(
            "Requantising a quantised model rounds it twice. Its original would give a better %s.", quant
        )


def _check_destination(destination: Path, settings: ExportSettings, source: str) -> None:
    wants_folder = settings.to in ("hf", "ollama")
    if not destination.exists():
        return
    if destination.is_dir() != wants_folder:
        wanted = "a folder" if wants_folder else f"a file, such as {destination / WEIGHTS_NAME}"
        raise InputError(f"{destination} is in the way: for {settings.to}, --output names {wanted}.")
    entries = list(destination.iterdir()) if wants_folder else [destination]
    if not entries:
        return
    origin = Path(source).expanduser().resolve()
    if origin.is_relative_to(destination) or destination in RunFolder(origin).entries():
        raise InputError(
            f"The export would write over {destination}, which it is made from. Pass another --output."
        )
    is_export = any(entry.name in (CONFIG, MODELFILE_NAME) for entry in entries) and all(
        entry.suffix in _EXPORTED_SUFFIXES or entry.name in (MODELFILE_NAME, eq_files.FOLDER)
        for entry in entries
    )
    if wants_folder and not is_export:
        raise InputError(f"{destination} holds other things than an export. Pass a new folder as --output.")
    if not settings.overwrite:
        raise InputError(
            f"{destination} exists already. Pass another --output, or --overwrite to replace it."
        )
