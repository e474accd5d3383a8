"""What to try after a run: less training where the model was harmed, more where it was still learning."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zenith.config.defaults import ResolvedRecipe
from zenith.corpus.samples import Samples
from zenith.runs.forgetting import PROBE_TOKENS, Forgetting
from zenith.runs.summary import ReplyPair
from zenith.trainer.prepare import Preparation

_STILL_FALLING = 0.02  # of the held-out loss, over the last third of a run
_MORE_LOOPS, _MORE_RUNAWAYS = 2, 3  # among the general prompts; one may be chance
_DIFFERENT_REPLIES = 3
_PREFERENCES = "pair", "marked"


@dataclass(frozen=True)
class Advisor:
    recipe: ResolvedRecipe
    samples: int | None  # in an epoch; None where the run's length was given in steps
    is_specialist: bool  # it answers only with labels, so that its general ability is of no use
    is_long_winded: bool  # its data's own replies would not end within the limit on a general one

    @classmethod
    def of(cls, prepared: Preparation, asked: Mapping[str, Any]) -> "Advisor":
        corpus, is_specialist = prepared.corpus, "class_labels" in prepared.base.generation_config
        chats = corpus.train if isinstance(corpus.train, Samples) else corpus.held_out
        is_long_winded = corpus.has_chats and chats.target_count > len(chats) * PROBE_TOKENS / 2
        return cls(
            prepared.recipe, None if "max_steps" in asked else corpus.size, is_specialist, is_long_winded
        )

    def advice(
        self,
        forgetting: Forgetting | None,
        metrics: Iterable[Mapping[str, Any]],
        replies: Sequence[ReplyPair],
    ) -> str | None:
        harm = self._collapse(replies) or (forgetting and self._harm(forgetting))
        if harm and not self.is_specialist:
            adapter = "" if self.recipe.adapts else ", or --use_lora"
            return (
                f"{harm} Try {self._length(0.5)}, or --learning_rate {self.recipe.learning_rate / 3:.2g}"
                f"{adapter}, in a new --output_dir."
            )
        if _was_falling({row["step"]: row["eval_loss"] for row in metrics if row.get("eval_loss")}):
            trend = "reward was still rising" if self.recipe.reward else "loss was still falling"
            return f"The held-out {trend}. The same command with {self._length(2)} goes on."
        return None

    def _collapse(self, replies: Sequence[ReplyPair]) -> str | None:
        """One safe reply can outrank every rejected one, so a rising accuracy does not show this."""
        before, after = {pair.before for pair in replies}, {pair.after for pair in replies}
        is_collapsed = (
            self.recipe.row_kind in _PREFERENCES and len(before) >= _DIFFERENT_REPLIES and len(after) == 1
        )
        return "The model now gives different prompts the same reply." if is_collapsed else None

    def _harm(self, forgetting: Forgetting) -> str | None:
        before, after = forgetting.runaways_before, forgetting.runaways_after
        if after.looping - before.looping >= _MORE_LOOPS:
            return "The model's replies now loop."
        if after.count - before.count >= _MORE_RUNAWAYS and not self.is_long_winded:
            return "The model's replies now run on."
        return "The model has lost some general ability." if forgetting.has_forgotten else None

    def _length(self, factor: float) -> str:
        steps = self.recipe.max_steps * factor
        if self.samples is None:
            return f"--max_steps {math.ceil(steps)}"
        return f"--epochs {steps / math.ceil(self.samples / self.recipe.global_batch_size):.3g}"


def _was_falling(losses: Mapping[int, float]) -> bool:
    """Takes the held-out loss by step."""
    last = max(losses, default=0)
    earlier = max((step for step in losses if step <= last * 2 / 3), default=None)
    if earlier is None or losses[last] > min(losses.values()):
        return False
    return losses[earlier] - losses[last] > _STILL_FALLING * abs(losses[earlier])
