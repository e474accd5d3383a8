"""The arithmetic in a run, in floating-point operations, and the time that it takes."""

import math
from dataclasses import astuple, dataclass, replace
from functools import partial

from zenith.model.cache import SEQUENCES_AT_ONCE
from zenith.planning import disk
from zenith.planning.extent import Load
from zenith.planning.fitting import Fit
from zenith.planning.inventory import Inventory
from zenith.planning.job import Job
from zenith.runs.objective_score import LENGTH_PROMPTS, LENGTH_TOKENS

_MLP_SHARE = 0.8  # of a usual layer's matrices
_DISK_BYTES_A_SECOND = 3.5e8  # written, flushed and checksummed, on a modest SSD


@dataclass(frozen=True)
class Work:
    """The FLOPs of a forward pass."""

    layers: float
    adapter: float
    mixing: float
    head: float

    @classmethod
    def of(cls, model: Inventory, load: Load, adapts: bool) -> "Work":
        length = load.squares / (load.tokens or 1)  # of the sample that an average token is in
        return cls(
            layers=2 * model.multiplied * load.tokens,
            adapter=2 * model.active_adapter * load.tokens * adapts,
            mixing=model.costs.mixer_flops(length) * load.tokens,
            head=2 * model.table * load.targets,
        )

    @property
    def forward(self) -> float:
        return self.layers + self.adapter + self.mixing + self.head

    def training(self, recomputed: bool = False, tiled: bool = False) -> float:
        """A frozen matrix needs no gradient of its own. "Model FLOPs" leave recomputation out."""
        matrices = (2 if self.adapter else 3) * (self.layers + self.head)
        again = recomputed * (self.forward - self.head) + tiled * _MLP_SHARE * self.layers
        return matrices + 3 * (self.adapter + self.mixing) + again


@dataclass(frozen=True)
class Pace:
    """The seconds that each kind of work takes."""

    per_step: float  # whatever its size: the update, and casting the new weights
    per_training_flop: float
    per_forward_flop: float
    per_reply_token: float = 0.0
    starting: float = 0.0  # loading the model, and the first use of the run's memory
    waiting: float = 0.0  # in a step, for other devices

    def on(self, devices: int) -> "Pace":
        """Returns the pace on so many devices, if they had equal work and no need to communicate."""
        return Pace(*(seconds / devices for seconds in astuple(self)))


def flops_per_token(job: Job) -> float:
    load = job.with_replies(job.data.train)
    return Work.of(job.model, load, job.recipe.adapts).training() / load.tokens


def work_in(job: Job, steps: int) -> Work:
    load = job.with_replies(job.data.trained(steps, job.recipe.global_batch_size))
    return Work.of(job.model, replace(load, tokens=job.repetition * load.tokens), job.recipe.adapts)


def training_seconds(job: Job, fit: Fit, pace: Pace, steps: int) -> float:
    work, bubble = work_in(job, steps), 1 + (job.layout.pipeline - 1) / job.micro_batches(fit.limit)
    flops = work.training(fit.checkpointing, "tiled_mlp" in fit.savings)
    scoring = job.scoring_passes * work.forward * pace.per_forward_flop
    tokens = job.with_replies(job.data.trained(steps, job.recipe.global_batch_size)).tokens
    scoring += job.second_model.flops_per_token * tokens * pace.per_forward_flop
    sampling = _sampling_seconds(job, pace, job.data.trained(1, job.recipe.global_batch_size))
    return (
        steps * (pace.per_step + pace.waiting + sampling) + flops * pace.per_training_flop * bubble + scoring
    )


def duration(job: Job, fit: Fit, pace: Pace, output_bytes: int, reply_tokens: int) -> tuple[float, float]:
    """Returns the seconds of a step, and of the run with its loading, evaluations, checkpoints and result."""
    recipe, data, training = job.recipe, job.data, partial(training_seconds, job, fit, pace)
    rounds = 1 + disk.evaluations(job) + 2 * recipe.use_qlora  # QLoRA measures its result on two bases
    held_out = data.held_out.like(rounds * recipe.measured_samples(int(data.held_out.samples)))
    measured = sum(Work.of(job.model, x, recipe.adapts).forward for x in (held_out, data.test, data.test))
    evaluating = measured * pace.per_forward_flop + _sampling_seconds(job, pace, held_out)
    written = disk.saves(job) * disk.checkpoint_bytes(job) + output_bytes
    replying = (
        0 if recipe.mock_data else reply_tokens * pace.per_reply_token + 2 * _probing_seconds(job, pace)
    )
    around = pace.starting + evaluating + replying + written / _DISK_BYTES_A_SECOND / job.machine.devices
    second = job.second_model
    around += second.starting_flops * pace.per_forward_flop + second.starting_passes * pace.per_reply_token
    around += second.flops_per_token * (held_out.tokens + 2 * data.test.tokens) * pace.per_forward_flop
    return training(1), training(recipe.max_steps - recipe.first_step) + around


def _probing_seconds(job: Job, pace: Pace) -> float:
    """Every objective but sft measures how long a reply is. Each is taken to reach its limit."""
    count = min(LENGTH_PROMPTS, job.data.held_out.samples or job.data.test.samples)
    if job.recipe.objective == "sft" or not count:
        return 0
    length = min(LENGTH_TOKENS, job.recipe.max_completion_length or LENGTH_TOKENS)
    flops = Work.of(job.model, Load(1, length, length, length**2).like(count), job.recipe.adapts).forward
    return flops * pace.per_forward_flop + length * pace.per_reply_token


def _sampling_seconds(job: Job, pace: Pace, prompts: Load) -> float:
    """Each token of a batch costs its arithmetic, and the batch one pass over the weights."""
    if not (sampling := job.sampling):
        return 0
    passes = (
        sampling.share * sampling.length * math.ceil(prompts.samples * sampling.count / SEQUENCES_AT_ONCE)
    )
    flops = Work.of(job.model, sampling.after(prompts), job.recipe.adapts).forward
    return flops * pace.per_forward_flop + passes * pace.per_reply_token
