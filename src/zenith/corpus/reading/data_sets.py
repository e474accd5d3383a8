"""Data sets on the hub, and folders laid out like them, through the `datasets` library."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zenith.corpus.reading.columnar import BATCH_ROWS, batch_rows
from zenith.corpus.reading.files import DataFile, Hints
from zenith.corpus.reading.rows import Row
from zenith.spec.errors import InputError, first_line

SPLITS = {  # the splits that each setting takes unasked, best first
    "train_data": ("train", "training"),
    "eval_data": ("validation", "valid", "val", "dev", "eval", "test"),
    "test_data": ("test",),
}


@dataclass(frozen=True)
class DataSet:
    name: str
    split: Any  # a datasets.Dataset, or an IterableDataset when streaming
    files: Sequence[Path]  # that hold its rows on this machine
    commit: str  # stands in for them when it streams from the hub

    def rows(self, hints: Hints, *, quiet: bool = False) -> Iterator[Row]:
        with _explained(self.name):
            yield from batch_rows(self.split.with_format("arrow").iter(BATCH_ROWS))

    def fingerprint(self, *, sampled: bool = False) -> str:
        parts = [DataFile(path).fingerprint(sampled=sampled) for path in self.files]
        return hashlib.sha256(" ".join([self.commit, *parts]).encode()).hexdigest()


def is_data_set_folder(folder: Path) -> bool:
    card = folder / "README.md"
    front_matter = rb"---\s*\n(?:(?!---).*\n)*?(configs|dataset_info):"
    return _was_saved_to_disk(folder) or (card.is_file() and bool(re.match(front_matter, card.read_bytes())))


def open_data_set(name: str, choices: Sequence[str], setting: str, streaming: bool) -> DataSet:
    """`choices` is what followed the name: nothing, a split, a config, or a config and a split."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{setting} {name} is no file, so it is taken for a data set, which needs the datasets library. "
            "Check the path, or run: pip install 'zenith-train[datasets]'"
        ) from None
    folder, commit, config = Path(name), "", None
    with _explained(name):
        if _was_saved_to_disk(folder):
            splits = datasets.load_from_disk(name)
        else:
            if choices and (len(choices) > 1 or choices[0] in datasets.get_dataset_config_names(name)):
                config, *choices = choices
            if streaming and not folder.is_dir():
                from huggingface_hub import dataset_info

                commit = str(dataset_info(name).sha)
            splits = datasets.load_dataset(name, config, streaming=bool(commit), revision=commit or None)
    splits = splits if isinstance(splits, dict) else {"train": splits}
    chosen = next((split for split in choices or SPLITS[setting] if split in splits), None)
    if chosen is None and (choices or len(splits) > 1):
        raise InputError(f"{name} has the splits {', '.join(splits)}. Choose one: --{setting} {name}:SPLIT")
    chosen = chosen or next(iter(splits))
    files = [] if commit else [Path(entry["filename"]) for entry in splits[chosen].cache_files]
    label = ":".join(filter(None, [name, config, chosen]))
    return DataSet(label, splits[chosen], files, commit and f"{label}@{commit}")


def _was_saved_to_disk(folder: Path) -> bool:
    has_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_split or (folder / "dataset_dict.json").is_file()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises dozens of kinds, from the network to Arrow
        raise InputError(
            f"{name} is no file, and cannot be read as a data set ({first_line(error.__cause__ or error)}). "
            "Check the path or the name; choose a config or a split as NAME:CONFIG:SPLIT."
        ) from None
