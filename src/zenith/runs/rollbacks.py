"""rollbacks.json: the steps whose batches a run passes over, since they made it diverge."""

from dataclasses import dataclass

from zenith.runs.document import Document


@dataclass(frozen=True)
class Stretch:
    first: int
    last: int


class Rollbacks(Document):
    stretches: tuple[Stretch, ...] = ()  # one for each rollback

    def passes_over(self, step: int) -> bool:
        return any(stretch.first <= step <= stretch.last for stretch in self.stretches)

    def since(self, step: int) -> list[Stretch]:
        return [stretch for stretch in self.stretches if stretch.last >= step]

    def adding(self, stretch: Stretch) -> "Rollbacks":
        return Rollbacks(stretches=(*self.stretches, stretch))
