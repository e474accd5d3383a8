"""Writes docs/settings.md from the fields of Recipe, so that the two cannot disagree."""

from pathlib import Path
from typing import get_args

from pydantic.fields import FieldInfo

from zenith.spec.recipe import Recipe

PAGE = Path(__file__).with_name("settings.md")
GROUPS = ("Model", "Method", "Extension", "Data", "Step", "Compute", "Parallel", "Run")
INTRODUCTION = """\
# Settings

Each name is a flag (`--max_steps` or `--max-steps`), a key of a [recipe](recipes.md) and a field of
`zenith.Recipe`. Flags beat the recipe. A switch is turned off with `--use_lora false`. An unknown name is an
error, and a setting that cannot matter in a run gets a one-line notice.

`python docs/make_settings.py` writes this page from the code.
"""


def row(name: str, field: FieldInfo) -> str:
    meaning, _, default = (field.description or "").partition(" Default")
    if default:
        default = default.removeprefix(":").strip().removesuffix(".")
    elif field.default not in (None, ()):
        default = f"`{str(field.default).lower()}`"
    choices = get_args(field.annotation)
    if choices and all(isinstance(choice, str) for choice in choices):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return f"| `{name}` | {default} | {meaning} |"


def page() -> str:
    groups = {group.__name__: group for group in Recipe.__mro__}
    lines = [INTRODUCTION]
    for title in GROUPS:
        group = groups[f"{title}Settings"]
        fields = group.model_fields
        lines += [f"## {title}", "", "| Setting | Default | Meaning |", "|---|---|---|"]
        lines += [*(row(name, field) for name, field in fields.items()), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
