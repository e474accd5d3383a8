"""Where each thing lies in a run folder, and who may write there."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from zenith.runs.atomic import sweep
from zenith.spec.errors import InputError

# Everything that a run writes. The recipe is last, so a half-moved run is still known for one.
_ENTRIES = (
    *("summary.json", "checkpoint-final", "adapter", "model.gguf", "Modelfile", "checkpoints"),
    "model.eq_adapter",
    *("scores.json", "replies"),
    *("metrics.jsonl", "events.jsonl", "baseline.json", "dropped.jsonl", "recipe.yaml"),
)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def baseline(self) -> Path:
        return self.path / "baseline.json"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def scores(self) -> Path:
        return self.path / "scores.json"

    @property
    def replies(self) -> Path:
        return self.path / "replies"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def final_model(self) -> Path:
        return self.path / "checkpoint-final"

    @property
    def gguf(self) -> Path:
        """In the final model's place, where the base was a GGUF."""
        return self.path / "model.gguf"

    @property
    def modelfile(self) -> Path:
        return self.path / "Modelfile"

    def holds_run(self) -> bool:
        """Not just any recipe.yaml: people give that name to recipes of their own."""
        return self.recipe.is_file() and b"\nresolved:" in self.recipe.read_bytes()

    def entries(self) -> list[Path]:
        """What is here under a name that a run writes."""
        return [self.path / name for name in _ENTRIES if (self.path / name).exists()]

    def result(self) -> Path:
        for output in (self.final_model, self.gguf, self.adapter):
            if output.exists():
                return output
        raise InputError(
            f"The run in {self.path} has written no model. "
            f"`zenith train {self.path}` finishes it, or says why."
        )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder and keeps other runs out. The lock dies with its process."""
        is_new = not self.path.exists()
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not os.access(self.path, os.W_OK):
                raise PermissionError(0, "Permission denied")
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or pass another --output_dir."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be written: {error.strerror}. Pass another --output_dir."
            ) from None
        try:
            sweep(self.path)
            sweep(self.checkpoints)
            yield
        finally:
            if is_new and not self.entries():
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    self.path.rmdir()
            lock.release()

    def set_aside(self) -> Path:
        """Moves the run into a subfolder, and leaves the user's other files where they are."""
        aside = next(path for n in itertools.count(1) if not (path := self.path / f"previous-{n}").exists())
        aside.mkdir()
        for entry in self.entries():
            entry.rename(aside / entry.name)
        return aside
