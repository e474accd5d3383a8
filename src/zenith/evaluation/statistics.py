"""From marks to scores. The item is the unit of every interval, however many replies it has."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

from zenith.runs.scores import Estimate, Interval

_Z = NormalDist().inv_cdf(0.975)


def pass_at_k(marks: Sequence[bool], k: int) -> float:
    """The chance that k of an item's replies, drawn without replacement, hold one that passes."""
    return 1 - math.comb(len(marks) - sum(marks), k) / math.comb(len(marks), k)


def estimate(values: Sequence[float]) -> Estimate:
    """With Wilson's interval, which holds near 0 and 1. For fractions it errs on the wide side."""
    mean, pseudo = fmean(values), _Z**2 / len(values)
    centre = (mean + pseudo / 2) / (1 + pseudo)
    reach = math.sqrt(pseudo * mean * (1 - mean) + pseudo**2 / 4) / (1 + pseudo)
    return Estimate(mean, (centre - reach if mean > 0 else 0.0, centre + reach if mean < 1 else 1.0))


def paired_interval(ours: Sequence[float], theirs: Sequence[float]) -> Interval:
    """Of the mean difference, by Agresti and Min: half an item is added to each of the four outcomes.

    Without those, two models that agree on a few items would be known to be equal.
    """
    differences = [mine - other for mine, other in zip(ours, theirs, strict=True)]
    count = len(differences) + 2
    mean = sum(differences) / count
    variance = (sum(difference**2 for difference in differences) + 1) / count - mean**2
    reach = _Z * math.sqrt(variance / count)
    return max(-1.0, mean - reach), min(1.0, mean + reach)
