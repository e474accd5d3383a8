"""What the corpus hands to the model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NO_TARGET = -100


@dataclass(frozen=True, eq=False)
class Sample:
    """One conversation, or one window of text."""

    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # unshifted: the token itself where it is a target, else NO_TARGET

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def target_count(self) -> int:
        """Nothing predicts the first token, so it never counts."""
        return int(np.count_nonzero(self.labels[1:] != NO_TARGET))
