"""Fetches a model from the Hugging Face hub: its small files at once, its weights when they are needed."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from zenith.spec.errors import InputError, first_line

DESCRIPTIONS = (
    "*.json",
    "*.jinja",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "adapter_model.safetensors",
)


def fetch(
    repository: str, revision: str | None, patterns: Sequence[str] = DESCRIPTIONS, but: str = "*/*"
) -> Path:
    """The folder that holds the matching files, named after its commit. Offline, the cached one."""
    try:
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=list(patterns), ignore_patterns=but
            )
        )
    except errors.GatedRepoError as error:
        problem = f"is gated. Accept its terms on the hub, then run `hf auth login` ({first_line(error)})"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}. Check the revision setting"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = (
            "is neither a path here nor a model on the hub. "
            "Check the name; a private one needs `hf auth login`"
        )
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        problem = (
            f"is not a path here, and cannot be fetched from the hub ({first_line(error)}). "
            "Check the name and the connection, or give a local folder"
        )
    raise InputError(f"The model {repository} {problem}.")
