"""What an objective learns on SmolLM2-135M-Instruct, with its defaults or with some of them changed.

    python benchmarks/objective_defaults.py --data FOLDER [--rows N] OBJECTIVE [SETTING=VALUE ...]

FOLDER holds TruthfulQA.csv. The settings are a recipe's, as in `use_lora=true learning_rate=1e-4`.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path
from typing import Any

import zenith

MODEL, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples"
HELD_OUT = 64


def questions(data: Path) -> list[dict[str, str]]:
    with (data / "TruthfulQA.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def on_pairs(data: Path) -> dict[str, Any]:
    """A question's best answer is chosen, and its first incorrect one is rejected."""
    pairs = [
        {
            "prompt": x["Question"],
            "chosen": x["Best Answer"],
            "rejected": x["Incorrect Answers"].split(";")[0],
        }
        for x in questions(data)
    ]
    pairs = random.Random(0).sample(pairs, len(pairs))
    return {"eval_data": pairs[:HELD_OUT], "train_data": pairs[HELD_OUT:]}


def on_answers(data: Path) -> dict[str, Any]:
    rows = [{"prompt": x["Question"], "response": x["Best Answer"]} for x in questions(data)]
    return {"train_data": rows[::7], "teacher": TEACHER}


def on_sums(_: Path) -> dict[str, Any]:
    files = {"train_data": EXAMPLES / "sums.jsonl", "eval_data": EXAMPLES / "sums_eval.jsonl"}
    return files | {"reward": "number", "max_completion_length": 12}


TASKS = dict.fromkeys(["dpo", "kto", "orpo", "simpo"], on_pairs) | {"distill": on_answers, "grpo": on_sums}


def measure(objective: str, data: Path, rows: int, changes: dict[str, str]) -> None:
    settings = TASKS[objective](data) | {"base_model": MODEL, "objective": objective}
    if isinstance(settings["train_data"], list):
        del settings["train_data"][rows:]
    with tempfile.TemporaryDirectory() as folder:
        summary = zenith.train(zenith.Recipe(**settings | {"output_dir": folder} | changes))
    print(
        f"{objective} {changes or ''}, step {summary.result_step} of {summary.steps}: {summary.verdict}.",
        summary.objective_score.describe(),
        f"Held-out loss: {summary.eval_loss_before:.3f} to {summary.eval_loss_after:.3f}.",
        f"Reply length: {summary.reply_length_before:.0f} to {summary.reply_length_after:.0f}.",
        *summary.forgetting.describe(),
        *(f"{pair.prompt!r} {pair.after!r}" for pair in summary.replies),
        sep="\n  ",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=160, help="the most questions to train on")
    parser.add_argument("objective", choices=TASKS)
    parser.add_argument("changes", nargs="*", metavar="SETTING=VALUE")
    options = parser.parse_args()
    measure(
        options.objective, options.data, options.rows, dict(each.split("=", 1) for each in options.changes)
    )
