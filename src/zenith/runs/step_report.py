"""A step's progress. It travels as a log record, so that the caller decides how to show it."""

import logging
from dataclasses import dataclass


@dataclass(frozen=True)
class StepReport:
    step: int
    steps: int
    loss: float
    tokens: int
    seconds: float
    reward: float | None = None

    @property
    def figure(self) -> str:
        """Where there is a reward, the loss says little."""
        return f"loss {self.loss:.4f}" if self.reward is None else f"reward {self.reward:.4f}"

    def send(self, logger: logging.Logger) -> None:
        logger.info("Step %d of %d: %s", self.step, self.steps, self.figure, extra={"step_report": self})

    @staticmethod
    def carried_by(record: logging.LogRecord) -> "StepReport | None":
        return getattr(record, "step_report", None)
