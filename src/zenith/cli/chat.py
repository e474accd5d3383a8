"""`zenith chat`."""

import sys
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
        _answer(Conversation(model, settings), prompt, settings.show_emotion)
    else:
        settings = ChatSettings(**{"temperature": _CONVERSATION_TEMPERATURE} | settings.asked())
        _converse(Conversation(model, settings), settings.show_emotion)


def _converse(conversation: "Conversation", show_emotion: bool) -> None:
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
                    _answer(conversation, message, show_emotion)
                except KeyboardInterrupt:
                    print()
                except InputError as error:
                    print(f"error: {error}", file=sys.stderr)


def _answer(conversation: "Conversation", message: str, show_emotion: bool) -> None:
    if show_emotion:
        feeling = conversation.feeling(message)
        level = "not learnt" if feeling.frustration_level is None else f"{feeling.frustration_level:.2f}"
        print(f"[emotion: {feeling.emotion or 'not learnt'}, frustration_level: {level}]")
    for piece in conversation.reply(message):
        print(piece, end="", flush=True)
    print()
