"""`on_alert`: tells a person of an event, through a webhook or a command of theirs."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from zenith.runs.courier import Courier
from zenith.runs.logs import Event
from zenith.spec.variables import VARIABLE, expand

ALERTING = frozenset({"slowdown", "slow_rank", "repeated_skips", "rollback", "restart", "failed", "finished"})
_SECONDS = 30  # for one alert


class Alerts:
    def __init__(self, target: str | None, run: Path) -> None:
        self._target, self._url, self._run = target, target and webhook_in(target), run.absolute()
        self._courier = Courier("on_alert")

    def consider(self, event: Event) -> None:
        if not self._target or event.kind not in ALERTING:
            return
        alert = {"kind": event.kind, "detail": event.detail, "run": str(self._run), "time": event.time}
        alert["text"] = f"{self._run.name}: {event.kind.replace('_', ' ')}: {event.detail}"
        self._courier.send(
            partial(_post, self._url, alert) if self._url else partial(_run, self._target, alert)
        )

    def close(self) -> None:
        self._courier.dismiss(2 * _SECONDS)


def webhook_in(target: str) -> str | None:
    """None for a command. Its variables are the shell's to expand, so that no value is ever read as code."""
    if not (target.startswith(("http://", "https://")) or VARIABLE.fullmatch(target)):
        return None
    url = expand(target, "on_alert")
    return url if url.startswith(("http://", "https://")) else None


def _post(url: str, alert: Mapping[str, str]) -> None:
    try:
        request = urllib.request.Request(
            url, json.dumps(alert).encode(), {"Content-Type": "application/json"}
        )
        urllib.request.urlopen(request, timeout=_SECONDS).close()
    except OSError:
        raise
    except Exception:  # its message would quote the URL, which is a secret
        raise ValueError("the webhook's URL or its answer is malformed") from None


def _run(command: str, alert: Mapping[str, str]) -> None:
    variables = {f"ZENITH_ALERT_{name.upper()}": text.replace("\0", "") for name, text in alert.items()}
    with subprocess.Popen(
        command,
        shell=True,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=sys.__stderr__,  # stdout is for results
        start_new_session=True,
    ) as process:
        try:
            process.communicate(json.dumps(alert).encode() + b"\n", _SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise TimeoutError(f"the command took over {_SECONDS} s") from None
    if process.returncode:
        raise RuntimeError(f"the command exited with {process.returncode}")
