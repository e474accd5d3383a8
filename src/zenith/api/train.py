"""`train`: starts a run, resumes it, or reports it, by what its folder holds."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from zenith.api.admission import admit, check_runnable, forecast_here
from zenith.api.attempt import Attempt, assemble_loop, explain
from zenith.api.outputs import announce_obstacles
from zenith.api.preparation import Preparation, notice_idle_settings, prepare
from zenith.api.trainee import Trainee, load_trainee
from zenith.kernels.allocator import keeping_freed_memory
from zenith.kernels.devices import choose_kernels
from zenith.planning.work import flops_per_token
from zenith.runs.folder import RunFolder
from zenith.runs.logs import EventLog
from zenith.runs.record import RunRecord
from zenith.runs.summary import Summary
from zenith.spec.defaults import check
from zenith.spec.errors import InputError
from zenith.spec.recipe import Recipe
from zenith.spec.variables import environment
from zenith.training.stopping import StopSignal

logger = logging.getLogger(__name__)

_REOPEN_A_FINISHED_RUN = {"max_steps", "keep", "early_stopping_patience"}


def train(recipe: Recipe, *, overwrite: bool = False) -> Summary:
    """Trains as the recipe says, into its `output_dir`, and returns how the run ended.

    The same call again resumes an unfinished run and reports a finished one. `overwrite` moves the run in
    that folder aside and starts anew. Raises InputError for wrong input, and RunError if the run fails.
    """
    check_runnable(recipe)
    check(recipe)
    run = RunFolder(Path(recipe.output_dir).expanduser())
    with environment(recipe.env or {}), run.claim():
        try:
            return _train_in(run, recipe, overwrite)
        except Exception as error:
            if (explained := explain(error, run)) is error:
                raise
            raise explained from error


def _train_in(run: RunFolder, recipe: Recipe, overwrite: bool) -> Summary:
    earlier = None if overwrite else _earlier_run(run)
    kernels = choose_kernels(recipe)
    prepared = prepare(earlier.continued_by(recipe) if earlier else recipe)
    _check_spares_its_inputs(run, prepared)
    notice_idle_settings(recipe, prepared)
    announce_obstacles(prepared.base)
    forecast = forecast_here(prepared, kernels)
    prepared = replace(
        prepared, recipe=prepared.recipe.but(gradient_checkpointing=forecast.fit.checkpointing)
    )
    changes = earlier.changes_to(_record(recipe, prepared), run) if earlier else {}
    if earlier and (finished := _finished(run, changes)):
        logger.info("The run in %s has finished already. A higher --epochs trains it longer.", run.path)
        return finished

    admit(forecast, recipe)
    record, trainee = _record(recipe, prepared), load_trainee(prepared, kernels)
    loop = assemble_loop(prepared.recipe, trainee.model, forecast.fit.limit, run)
    attempt = Attempt(prepared, trainee, loop, run, flops_per_token(forecast.job))
    _announce(prepared, trainee)
    stop = StopSignal()
    with stop.listening(), keeping_freed_memory():
        if overwrite and run.entries():
            logger.warning("Moved the old run to %s.", run.set_aside())
        run.summary.unlink(missing_ok=True)
        record.write(run)
        prepared.corpus.write_dropped(run.path)
        _log_changes(run, changes, prepared)
        summary = attempt.make(stop)
        prepared.corpus.write_dropped(run.path)  # a streamed corpus knows more by now
        return summary


def _record(asked: Recipe, prepared: Preparation) -> RunRecord:
    return RunRecord(asked.asked(), prepared.recipe, prepared.fingerprints())


def _earlier_run(run: RunFolder) -> RunRecord | None:
    if run.holds_run():
        return RunRecord.read(run)
    if entries := run.entries():
        raise InputError(
            f"{entries[0]} is in the way, and is not part of a run. "
            "Pass another --output_dir, or --overwrite to move it aside."
        )
    return None


def _check_spares_its_inputs(run: RunFolder, prepared: Preparation) -> None:
    taken = [entry.resolve() for entry in run.entries()]
    for name in filter(None, (prepared.base.name, prepared.recipe.adapter, prepared.recipe.tokenizer)):
        path = Path(name).expanduser().resolve()
        if path == run.path.resolve() or any(path.is_relative_to(entry) for entry in taken):
            raise InputError(
                f"The run would write over {name}, which it starts from. Pass another --output_dir."
            )


def _finished(run: RunFolder, changes: Mapping[str, str]) -> Summary | None:
    summary = Summary.read(run.summary)
    if summary is None or summary.status != "finished" or changes.keys() & _REOPEN_A_FINISHED_RUN:
        return None
    return summary if all((run.path / name).exists() for name in summary.outputs) else None


def _log_changes(run: RunFolder, changes: Mapping[str, str], prepared: Preparation) -> None:
    events = EventLog(run.events)
    events.mend()
    for change in changes.values():
        logger.warning("%s.", change)
        events.record("setting_changed", change)
    if changes.keys() & {"batch_size", "gradient_accumulation_steps"}:
        logger.warning("A step keeps its %d samples.", prepared.recipe.global_batch_size)


def _announce(prepared: Preparation, trainee: Trainee) -> None:
    recipe, kernels = prepared.recipe, trainee.model.kernels
    trained = sum(weight.numel() for weight in trainee.model.trainable().values())
    logger.info(
        "Training %s weights (%s) on %s in %s: %d steps of %d samples, learning rate %g.",
        f"{trained:,}",
        f"{'QLoRA' if prepared.base.quantized else 'LoRA'}, rank {recipe.lora_r}" if recipe.adapts else "all",
        kernels.device,
        str(kernels.dtype).removeprefix("torch."),
        recipe.max_steps,
        recipe.global_batch_size,
        recipe.learning_rate,
    )
