"""`train`: starts a run, resumes it, or reports it, by what its folder holds."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from zenith.api.admission import admit, check_runnable, forecast_here, ranks_of
from zenith.api.attempt import Attempt, assemble_loop, explain
from zenith.api.forecast import Forecast
from zenith.api.outputs import announce_obstacles
from zenith.api.preparation import Preparation, notice_idle_settings, prepare_on, settle_on_base
from zenith.api.trainee import Trainee, load_trainee
from zenith.kernels.allocator import keeping_freed_memory
from zenith.kernels.devices import choose_kernels, take_place
from zenith.kernels.plain import Kernels
from zenith.parallel.world import World, joined
from zenith.planning.layout import Layout
from zenith.planning.work import flops_per_token
from zenith.runs.folder import RunFolder
from zenith.runs.logs import EventLog
from zenith.runs.record import RunRecord
from zenith.runs.summary import Summary
from zenith.spec.errors import InputError
from zenith.spec.ranks import Place
from zenith.spec.recipe import Recipe
from zenith.spec.variables import environment
from zenith.training.stopping import StopSignal

logger = logging.getLogger(__name__)

_REOPEN_A_FINISHED_RUN = {"max_steps", "keep", "early_stopping_patience"}


def train(recipe: Recipe, *, overwrite: bool = False) -> Summary:
    """Trains as the recipe says, into its `output_dir`, and returns how the run ended.

    The same call again resumes an unfinished run and reports a finished one. `overwrite` moves the run in
    that folder aside and starts anew. Raises InputError for wrong input, and RunError if the run fails.
    Under torchrun every rank makes this call, and they train together.
    """
    run, place = RunFolder(Path(recipe.output_dir).expanduser()), Place.here()
    with environment(recipe.env or {}), joined(place) as world, ExitStack() as claim:
        world.together(lambda: check_runnable(recipe, place))
        world.by_leader(lambda: claim.enter_context(run.claim()))
        try:
            return _train_in(run, recipe, overwrite, world)
        except Exception as error:
            if (explained := explain(error, run)) is error:
                raise
            raise explained from error


def _train_in(run: RunFolder, recipe: Recipe, overwrite: bool, world: World) -> Summary:
    earlier = world.by_leader(lambda: None if overwrite else _earlier_run(run))
    kernels, prepared, forecast = world.together(lambda: _look_ahead(run, recipe, earlier, world.place))
    forecast = replace(forecast, fit=world.share(forecast.fit))  # free memory differs from rank to rank
    prepared = replace(
        prepared, recipe=prepared.recipe.but(gradient_checkpointing=forecast.fit.checkpointing)
    )
    changes = world.by_leader(lambda: earlier.changes_to(_record(recipe, prepared), run) if earlier else {})
    if earlier and (finished := world.by_leader(lambda: _finished(run, changes))):
        logger.info("The run in %s has finished already. A higher --epochs trains it longer.", run.path)
        return finished

    world.by_leader(lambda: admit(forecast, recipe))
    record = world.by_leader(lambda: _record(recipe, prepared))
    trainee = load_trainee(prepared, kernels, forecast.fit.limit, world)
    loop = assemble_loop(prepared.recipe, trainee.engine, run)
    attempt = Attempt(prepared, trainee, loop, run, flops_per_token(forecast.job))
    _announce(prepared, trainee, forecast.job.layout)
    stop = StopSignal(world)
    with stop.listening(), keeping_freed_memory():
        world.by_leader(lambda: _open_folder(run, record, prepared, changes, overwrite))
        summary = attempt.make(stop)
        world.by_leader(lambda: prepared.corpus.write_dropped(run.path))  # a streamed one knows more by now
        return summary


def _look_ahead(
    run: RunFolder, recipe: Recipe, earlier: RunRecord | None, place: Place
) -> tuple[Kernels, Preparation, Forecast]:
    kernels = choose_kernels(recipe)
    take_place(kernels.device, place)
    continued = earlier.continued_by(recipe) if earlier else recipe
    prepared = prepare_on(*settle_on_base(continued), ranks_of(recipe, place))
    _check_spares_its_inputs(run, prepared)
    notice_idle_settings(recipe, prepared)
    announce_obstacles(prepared.base)
    return kernels, prepared, forecast_here(prepared, kernels, place)


def _open_folder(
    run: RunFolder, record: RunRecord, prepared: Preparation, changes: Mapping[str, str], overwrite: bool
) -> None:
    if overwrite and run.entries():
        logger.warning("Moved the old run to %s.", run.set_aside())
    run.summary.unlink(missing_ok=True)
    record.write(run)
    prepared.corpus.write_dropped(run.path)
    _log_changes(run, changes, prepared)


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


def _announce(prepared: Preparation, trainee: Trainee, layout: Layout) -> None:
    recipe, kernels = prepared.recipe, trainee.engine.model.kernels
    logger.info(
        "Training %s weights (%s) on %s in %s: %d steps of %d samples, learning rate %g.",
        f"{trainee.parameters:,}",
        f"{'QLoRA' if prepared.base.quantized else 'LoRA'}, rank {recipe.lora_r}" if recipe.adapts else "all",
        f"{layout.devices} {kernels.device} ranks ({layout.describe()})"
        if layout.devices > 1
        else kernels.device,
        str(kernels.dtype).removeprefix("torch."),
        recipe.max_steps,
        recipe.global_batch_size,
        recipe.learning_rate,
    )
