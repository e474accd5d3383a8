"""A recipe from a file or a run folder."""

from os import PathLike
from pathlib import Path
from typing import Any

from zenith.runs.folder import RunFolder
from zenith.runs.record import RunRecord
from zenith.spec.errors import InputError
from zenith.spec.recipe import Recipe
from zenith.spec.recipe_file import flat_settings, read_document


def load_recipe(path: str | PathLike[str], **overrides: Any) -> Recipe:
    """The settings in a YAML or JSON file, or those that a run was started with, under `overrides`."""
    source = Path(path).expanduser()
    run = RunFolder(source if source.is_dir() else source.parent)
    if source in (run.path, run.recipe) and run.holds_run():
        return Recipe(**RunRecord.read(run).command() | {"output_dir": run.path} | overrides)
    if source.is_dir():
        raise InputError(f"{source} holds no run. Give a recipe file, or a folder that `zenith train` wrote.")
    settings = flat_settings(source, read_document(source))
    try:
        from_file = Recipe(**{name: value for name, value in settings.items() if name not in overrides})
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return from_file.but(**overrides)
