"""Did the model get better? A paired test on the held-out samples."""

import math

import numpy as np

from zenith.inference.heldout import Losses
from zenith.runs.summary import Verdict


def judge(before: Losses, after: Losses) -> Verdict:
    """The change in loss per target, against two standard errors of it, with samples as the unit."""
    if math.isinf(after.mean):
        return "worse"
    if math.isinf(before.mean):
        return "better"
    count = len(before.sums)
    if count < 2:
        return "inconclusive"
    change, targets = after.mean - before.mean, np.array(before.targets)
    residuals = np.subtract(after.sums, before.sums) - change * targets
    standard_error = math.sqrt(count / (count - 1) * np.sum(residuals**2)) / targets.sum()
    if abs(change) <= 2 * standard_error:
        return "inconclusive"
    return "better" if change < 0 else "worse"
