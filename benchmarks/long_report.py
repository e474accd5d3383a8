"""How long report.html and `zenith status` take at a million steps, and Chromium to show the page.

python benchmarks/long_report.py
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import zenith

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import browser
from scratch import from_scratch

STEPS = 1_000_000


def write_metrics(path: Path) -> None:
    with path.open("w") as file:
        for step in range(1, STEPS + 1):
            loss, norm = 2 + 9 / step**0.3 + random.gauss(0, 0.05), random.lognormvariate(0, 0.2)
            row = {"step": step, "loss": loss, "lr": 3e-4 * (1 - step / STEPS), "grad_norm": norm}
            print(json.dumps(row | {"tokens": step << 22, "tokens_per_second": 1e6}), file=file)


def timed(name: str, action: Callable[[], object]) -> None:
    before = os.times()
    action()
    _, _, user, system, wall = (after - then for after, then in zip(os.times(), before, strict=True))
    print(f"{name}: {wall:.1f} s, with {user + system:.1f} s of CPU time")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        zenith.train(from_scratch(max_steps=1, output_dir=(run := Path(name))))
        write_metrics(run / "metrics.jsonl")
        for command in ("report", "status"):
            words = [sys.executable, "-m", "zenith", command, run]
            timed(
                f"zenith {command}",
                lambda words=words: subprocess.run(words, check=True, capture_output=True),
            )
        print(f"report.html: {(run / 'report.html').stat().st_size / 1e3:.0f} kB")
        picture = f"--screenshot={run / 'page.png'}"
        timed(
            "Chromium, from its start to a picture", lambda: browser.open_page(run / "report.html", picture)
        )


if __name__ == "__main__":
    main()
