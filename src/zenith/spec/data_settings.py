"""The settings that decide what a run trains on."""

from pydantic import Field

from zenith.spec.settings import Locations, Settings


class DataSettings(Settings):
    train_data: Locations = ()
    """What to train on: one or more files of chats or of text."""
    eval_data: Locations = ()
    """Held-out data. Default: a share of train_data."""
    test_data: Locations = ()
    """Data that is measured once, at the end."""
    eval_fraction: float | None = Field(None, ge=0, lt=1)
    """The share of train_data to hold out. Default: a tenth, at least 8 samples and at most 256."""
    max_seq_length: int | None = Field(None, ge=2)
    """The most tokens in a sample. Default: 2048 for chats, 512 for text, within the model's context."""
    system_prompt: str | None = None
    """A system message for the chats that have none."""
    chat_template: str | None = None
    """A Jinja file, a template, or `chatml`. Default: the model's own, else ChatML."""
