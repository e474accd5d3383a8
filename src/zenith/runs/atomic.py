"""Writing so that a kill or a full disk never leaves a partial file under its final name."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` if the block ends without an error."""
    scratch = _scratch_beside(path)
    try:
        yield scratch
        flush(scratch)
        scratch.replace(path)
        flush(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields an empty scratch folder, which replaces `path` if the block ends without an error."""
    scratch = _scratch_beside(path)
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for entry in (*scratch.iterdir(), scratch):
            flush(entry)
        remove_folder(path)
        scratch.rename(path)
        flush(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def remove_folder(path: Path) -> None:
    """Takes the name away first, so that a half-deleted folder is never mistaken for a whole one."""
    if path.exists():
        doomed = _scratch_beside(path.with_name(path.name + ".old"))
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))


def sweep(folder: Path) -> None:
    """Removes what a killed writer left. Only for a caller that has the folder to itself."""
    for leftover in folder.glob(f".*{PARTIAL}"):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
