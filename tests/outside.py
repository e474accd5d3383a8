"""Things from outside the project that some tests need. Missing, they skip a test, and fail it in CI."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"


def require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def hub_model(name):
    """The local folder of a small public model, downloaded if need be."""
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.json", "model*.safetensors", "*.txt", "*.jinja"]
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except OSError as error:
        require(False, f"{name} cannot be downloaded: {error}")
