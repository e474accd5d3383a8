"""The commands that `zenith launch` runs for itself. `--help` does not list them."""

import sys
from pathlib import Path

from zenith.api import roles
from zenith.runs.folder import RunFolder
from zenith.supervision.orders import Orders


def job() -> int:
    return roles.job(Orders.model_validate_json(sys.stdin.buffer.read()))


def node(run: Path, address: str, port: int, /) -> int:
    return roles.node(RunFolder(run), address, port)


def rank(run: Path, /) -> int:
    return roles.rank(RunFolder(run))
