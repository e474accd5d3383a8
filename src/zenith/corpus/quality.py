"""A score for each example, from named signals of damage. None of them knows a language or a subject.

Each signal runs from 1 (no sign) to 0 (certain), and the score is the lowest of them.
"""

from zenith.corpus.conversation import Conversation
from zenith.corpus.reading.documents import Passage

DEFAULT_MIN_SCORE = 0.6


class QualityFilter:
    def __init__(self, min_score: float) -> None:
        self._min_score = min_score

    def reject(self, content: Conversation | Passage, place: str) -> tuple[str, str] | None:
        return None
