"""How well the EQ adapter tells emotions and frustration, on samples that it did not train on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EqScores:
    """A figure is None where no sample has its label."""

    emotion_samples: int
    emotion_accuracy: float | None
    majority_accuracy: float | None  # of always naming those samples' commonest emotion
    frustration_samples: int
    frustration_error: float | None  # mean and absolute

    def describe(self) -> str:
        parts = []
        if self.emotion_accuracy is not None:
            parts.append(
                f"emotion right in {self.emotion_accuracy:.1%} of {self.emotion_samples:,} samples "
                f"(always the commonest: {self.majority_accuracy:.1%})"
            )
        if self.frustration_error is not None:
            parts.append(
                f"frustration_level off by {self.frustration_error:.3f} "
                f"on average over {self.frustration_samples:,} samples"
            )
        return "; ".join(parts)
