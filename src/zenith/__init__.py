"""Train and fine-tune language models on the hardware you have.

Only the names in `__all__` are public. They load on first use, so that importing Zenith is instant
and leaves the process as it was.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zenith.spec.errors import InputError, RunError
    from zenith.spec.recipe import Recipe

__all__ = [
    "InputError",
    "Recipe",
    "RunError",
]

_HOMES = {
    "InputError": "zenith.spec.errors",
    "Recipe": "zenith.spec.recipe",
    "RunError": "zenith.spec.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'zenith' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
