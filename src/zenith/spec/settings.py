"""The common ground of every group of settings: strict names and readable refusals."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from zenith.spec.errors import InputError, did_you_mean


def _path_as_text(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value


def _one_as_many(value: Any) -> Any:
    return (value,) if isinstance(value, str | PathLike) else value


Location = Annotated[str, BeforeValidator(_path_as_text)]
"""A path or a name on the hub."""

Locations = Annotated[tuple[Location, ...], BeforeValidator(_one_as_many)]


class Settings(BaseModel):
    """A frozen group of settings. `None` leaves a value for Zenith to choose."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(self._explain(error.errors()[0])) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return f"{name} is not a setting.{did_you_mean(name, cls.model_fields)}"
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        return f"{name} cannot be {problem['input']!r}: {reason}."

    def asked(self) -> dict[str, Any]:
        """The settings that were given, as plain data."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def but(self, **changes: Any) -> Self:
        """A copy with these settings changed."""
        return type(self)(**self.asked() | changes)
