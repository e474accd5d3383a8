"""`zenith chat`."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from zenith.spec.chat_settings import ChatSettings
from zenith.spec.errors import InputError

if TYPE_CHECKING:
    from zenith.api.chat import Conversation

_CONVERSATION_TEMPERATURE = 0.7  # greedy replies of small models go round in circles


def command(
    model: Annotated[str, Parameter(help="A hub name, a model folder, an adapter or a run folder.")],
    prompt: Annotated[str | None, Parameter(help="Print one reply to this, and leave.")] = None,
    /,
    *,
    settings: Annotated[ChatSettings | None, Parameter(name="*")] = None,
) -> None:
    from zenith.api.chat import Conversation

    settings = settings or ChatSettings()
    if prompt is not None:
        _stream(Conversation(model, settings).reply(prompt))
    else:
        _converse(
            Conversation(model, ChatSettings(**{"temperature": _CONVERSATION_TEMPERATURE} | settings.asked()))
        )


def _converse(conversation: "Conversation") -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() its line editing)
        print("/new starts again, Ctrl-C cuts a reply short, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while (message := input("> " if interactive else "").strip()) != "/exit":
            if message == "/new":
                conversation.forget()
            elif message:
                try:
                    _stream(conversation.reply(message))
                except KeyboardInterrupt:
                    print()
                except InputError as error:
                    print(f"error: {error}", file=sys.stderr)


def _stream(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
