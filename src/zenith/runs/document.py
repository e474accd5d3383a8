"""A JSON file of a run, with its format version."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from zenith.runs.atomic import write_text
from zenith.spec.errors import InputError


class Document(BaseModel):
    # JSON has no NaN or infinity. As strings they come back as they were.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)

    version: int = 1

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if the file is missing or damaged."""
        try:
            content = json.loads(path.read_bytes())
            if content["version"] > cls.model_fields["version"].default:
                raise InputError(f"{path} was written by a newer Zenith. Upgrade to go on with this run.")
            return cls.model_validate(content)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")
