"""A folder per step: safetensors shards keyed by parameter name, and a manifest of their checksums."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zenith.formats.tensor_files import checksum, in_shards, read_shapes, read_tensor, write_tensors
from zenith.runs.atomic import remove_folder, whole_folder
from zenith.runs.document import Document
from zenith.training.optimizer import Optimizer
from zenith.training.progress import Progress

_MANIFEST = "manifest.json"


class Manifest(Document):
    progress: Progress
    sha256: dict[str, str]  # by file name


@dataclass(frozen=True)
class Checkpoints:
    path: Path
    keep_newest: int
    keep_every: int | None

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", folder.name) for folder in self.path.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def is_permanent(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0

    def save(self, optimizer: Optimizer, progress: Progress) -> None:
        with whole_folder(self._folder(progress.step)) as folder:
            checksums = {}
            for index, shard in enumerate(in_shards(optimizer.tensors())):
                file = folder / f"shard-{index:05}.safetensors"
                write_tensors(file, shard)
                checksums[file.name] = checksum(file)
            Manifest(progress=progress, sha256=checksums).write(folder / _MANIFEST)
        for step in self.steps()[: -self.keep_newest]:
            if not self.is_permanent(step) and (progress.best is None or step != progress.best.step):
                remove_folder(self._folder(step))

    def load(self, step: int, optimizer: Optimizer) -> Progress | None:
        """None, with nothing changed, if that checkpoint is missing or damaged."""
        homes, manifest = self.files(step), Manifest.read(self._folder(step) / _MANIFEST)
        if homes is None or manifest is None:
            return None
        for name, file in homes.items():
            optimizer.restore(name, read_tensor(file, name))
        return manifest.progress

    def files(self, step: int) -> dict[str, Path] | None:
        """The file of each tensor, if that checkpoint is whole."""
        folder = self._folder(step)
        manifest = Manifest.read(folder / _MANIFEST)
        if manifest is None:
            return None
        files = {folder / name: digest for name, digest in manifest.sha256.items()}
        if not all(file.is_file() and checksum(file) == digest for file, digest in files.items()):
            return None
        return {name: file for file in files for name in read_shapes(file)}

    def resume(self, optimizer: Optimizer, on_damage: Callable[[Path], None]) -> Progress:
        """From the newest whole checkpoint, or the start. Damaged ones are renamed, out of pruning's way."""
        for step in reversed(self.steps()):
            if progress := self.load(step, optimizer):
                return progress
            damaged = self._folder(step).with_suffix(".damaged")
            remove_folder(damaged)
            on_damage(self._folder(step).rename(damaged))
        return Progress()

    def _folder(self, step: int) -> Path:
        return self.path / f"step-{step:06}"
