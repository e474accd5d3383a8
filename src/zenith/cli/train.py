"""`zenith train`."""

import math
import shlex
import textwrap
from collections.abc import Iterator
from itertools import islice
from json import dumps, loads
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from zenith.cli.cooldowns import describe_cooldowns
from zenith.cli.export import describe_losses
from zenith.cli.recipe_flags import Flags, RecipePath, recipe_from
from zenith.cli.terminal import end_progress, show
from zenith.config.errors import ExitCode
from zenith.config.ranks import RankInfo
from zenith.config.variables import environment
from zenith.config.wording import duration_text, size_text
from zenith.runs.folder import RunFolder
from zenith.runs.scores import describe, read_scores
from zenith.runs.summary import Export, Summary, Verdict

_SOURCES_SHOWN = 20
_VERDICTS = {
    "better": "better",
    "worse": "worse",
    "inconclusive": "inconclusive, as the change is within two standard errors",
    "unmeasured": "unmeasured, as no data was held out",
}
_CUTS = {
    "cut_at_turn": "lost whole replies",
    "cut_in_reply": "cut inside the first reply",
    "no_target": "dropped, as the prompt alone is too long",
}


def command(
    recipe: RecipePath = None,
    /,
    *,
    settings: Flags = None,
    overwrite: Annotated[bool, Parameter(help="Move the run in output_dir aside and start anew.")] = False,
    json: Annotated[bool, Parameter(help="Print summary.json in place of the report.")] = False,
) -> int:
    asked = recipe_from(recipe, settings)
    with environment(asked.env or {}):  # torch reads some variables as it loads, which takes seconds
        from zenith.api.train import train

    summary = train(asked, overwrite=overwrite)
    end_progress()
    if RankInfo.from_env().rank == 0:
        report = describe_run(summary, Path(asked.output_dir), "train")
        show([as_json(summary)] if json else report)
    return summary.exit_code


def as_json(summary: Summary) -> str:
    """Escapes all but ASCII, since the sample replies may hold a terminal's 8-bit controls."""
    return dumps(loads(summary.model_dump_json()))


def describe_run(summary: Summary, run: Path, command: str) -> Iterator[str]:
    folder = shlex.quote(str(run))
    if summary.verdict is None:
        yield from _speed(summary)
        yield f"Stopped after step {summary.steps}: {summary.cause}."
        yield f"The same command goes on from there, and so does: zenith {command} {folder}"
        return
    for reply in summary.replies:
        yield from (
            "",
            _quote("Prompt", reply.prompt),
            _quote("Before", reply.before),
            _quote("After", reply.after),
        )
    yield ""
    yield from _figures(summary)
    yield f"Verdict: {_verdict(summary, summary.verdict)}."
    yield from describe(read_scores(RunFolder(run.expanduser())))
    yield from describe_cooldowns(run)
    if summary.exit_code == ExitCode.GOT_WORSE:
        yield (
            f"No model was written; the checkpoints stay in {run / 'checkpoints'}. "
            "Try a --learning_rate ten times lower, fewer --epochs or more data, in a new --output_dir. "
            "With --keep last, this run writes its last weights anyway."
        )
        return
    yield from [summary.advice] if summary.advice else ()
    yield from _gguf_choice(summary.gguf) if summary.gguf else ()
    yield f"Wrote {', '.join(str(run / name) for name in summary.outputs)}. Next:"
    yield f"  zenith chat {folder}"
    if summary.task_scores:
        yield f"  zenith predict {folder} FILE --output predictions.csv"
    if summary.gguf is None:
        yield f"  zenith export {folder} --to ollama --output {shlex.quote(str(run / 'ollama'))}"
    for_ollama = run if summary.gguf else run / "ollama"
    yield f"  ollama create my-model -f {shlex.quote(str(for_ollama / 'Modelfile'))}"
    if summary.fits_gguf_base:
        adapter = shlex.quote(str(run / "adapter.gguf"))
        yield "Or keep the base untouched, and all of the gain, with the adapter beside it:"
        yield f"  zenith export {folder} --to gguf-lora --output {adapter}"


def _verdict(summary: Summary, verdict: Verdict) -> str:
    losses = summary.eval_loss_before, summary.eval_loss_after, summary.test_loss_before, summary.test_loss
    before, after, test_before, test_after = (math.nan if loss is None else loss for loss in losses)
    if summary.score_fell:
        return "worse, as the task score fell by over two standard errors"
    if verdict == "worse" and summary.objective_score and not summary.objective_score.is_worse:
        return "worse, as the held-out loss rose by over two standard errors"
    if verdict == "inconclusive" and after < before and test_after > test_before:
        return "inconclusive, as the held-out loss fell and the test loss rose"
    return _VERDICTS[verdict]


def _gguf_choice(gguf: Export) -> Iterator[str]:
    if gguf.kl is None:
        yield f"model.gguf is {gguf.quant}: with nothing held out, a smaller type could do unseen harm."
    else:
        yield f"model.gguf is {gguf.quant}, the smallest type that stays close to the trained model."
    yield from describe_losses(gguf)


def _figures(summary: Summary) -> Iterator[str]:
    skipped = f" ({summary.skipped_steps} skipped)" if summary.skipped_steps else ""
    yield f"{summary.steps} steps{skipped}, {summary.tokens:,} tokens."
    if summary.cut:
        cuts = ", ".join(f"{count:,} {_CUTS[kind]}" for kind, count in summary.cut.items())
        yield f"Chats over max_seq_length {summary.max_seq_length:,}: {cuts}."
    yield from _speed(summary)
    if summary.cause and summary.exit_code == ExitCode.DONE:
        yield f"The run {summary.cause}."
    yield from (_test_reward if summary.metric == "reward" else _losses)(summary)
    if summary.objective_score:
        yield summary.objective_score.describe()
    if summary.reply_length_before is not None:
        before, after = f"{summary.reply_length_before:.0f}", f"{summary.reply_length_after:.0f}"
        yield f"Reply length: {before} tokens before, {after} after."
    if summary.signal:
        yield summary.signal.describe()
    for rows, score in summary.task_scores.items():
        yield from score.describe(rows, is_run=True)
    yield from summary.forgetting.describe() if summary.forgetting else ()
    for data, scores in (("held-out", summary.eq_held_out), ("test", summary.eq_test)):
        if scores:
            yield f"EQ on {data} data: {scores.describe()}."


def _losses(summary: Summary) -> Iterator[str]:
    if summary.eval_loss_before is not None:
        before, after = _loss(summary.eval_loss_before), _loss(summary.eval_loss_after)
        yield f"Held-out loss: {before} before, {after} after (step {summary.result_step})."
    for source, (before_loss, after_loss) in islice(summary.source_losses.items(), _SOURCES_SHOWN):
        yield f"  {source}: {_loss(before_loss)} before, {_loss(after_loss)} after."
    if (unshown := len(summary.source_losses) - _SOURCES_SHOWN) > 0:
        yield f"  summary.json has those of {unshown:,} more sources."
    if summary.test_loss is not None:
        before = "" if summary.test_loss_before is None else f"{_loss(summary.test_loss_before)} before, "
        yield f"Test loss: {before}{_loss(summary.test_loss)} after."


def _test_reward(summary: Summary) -> Iterator[str]:
    """The losses of such a run are only its rewards, negated."""
    if summary.test_loss is not None and summary.test_loss_before is not None:
        yield f"Test reward: {0 - summary.test_loss_before:.4f} before, {0 - summary.test_loss:.4f} after."


def _speed(summary: Summary) -> Iterator[str]:
    if summary.median_step_seconds is not None:
        yield (
            f"Median step {duration_text(summary.median_step_seconds)}, "
            f"{summary.tokens_per_second:,.0f} tokens/s per device, {summary.model_tflops:g} model TFLOP/s, "
            f"peak memory {size_text(summary.peak_memory_bytes)}."
        )


def _loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def _quote(label: str, text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    shown = " ".join(printable.split())
    shown = shown if len(shown) <= 300 else f"{shown[:297]}..."
    return textwrap.fill(
        shown or "(nothing)", 100, initial_indent=f"{label + ':':8}", subsequent_indent=" " * 8
    )
