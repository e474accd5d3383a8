"""What fine-tuning achieves on real data. Nothing here is timed.

    python benchmarks/fine_tune_quality.py --data FOLDER [--checks better worse precision]

FOLDER holds gsm8k_train.jsonl, wiki.test.raw and wiki.valid.raw.
"""

import argparse
import tempfile
from pathlib import Path

import zenith

MODEL = "HuggingFaceTB/SmolLM2-135M"


def on_gsm8k(data: Path, scratch: Path, **settings: float) -> None:
    """The plain command on 400 rows."""
    rows = scratch / "gsm8k-400.jsonl"
    rows.write_bytes(b"".join((data / "gsm8k_train.jsonl").read_bytes().splitlines(keepends=True)[:400]))
    recipe = zenith.Recipe(base_model=f"{MODEL}-Instruct", train_data=rows, use_lora=True, **settings)
    summary = zenith.train(recipe.but(output_dir=scratch / "run"))
    print(
        f"400 rows of GSM8K {settings or ''}: {summary.steps} steps, "
        f"held-out loss {summary.eval_loss_before} to {summary.eval_loss_after}, "
        f"{summary.verdict}, exit {summary.exit_code}, wrote {summary.outputs}"
    )


def by_precision(data: Path, scratch: Path) -> None:
    """Forty steps of the standard job on the tuned path, and on the plain one in f32."""
    recipe = zenith.Recipe(
        base_model=MODEL,
        train_data=data / "wiki.test.raw",
        eval_data=data / "wiki.valid.raw",
        eval_batches=5,
        eval_every=40,
        use_lora=True,
        global_batch_size=4,
        max_steps=40,
    )
    for name, settings in {"tuned": {}, "plain f32": {"mixed_precision": "f32", "compile": "off"}}.items():
        summary = zenith.train(recipe.but(output_dir=scratch / name, **settings))
        print(
            f"{name}: held-out loss {summary.eval_loss_before:.4f} to {summary.eval_loss_after:.4f}",
            flush=True,
        )


CHECKS = {
    "better": on_gsm8k,
    "worse": lambda data, scratch: on_gsm8k(data, scratch, learning_rate=1),
    "precision": by_precision,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    options = parser.parse_args()
    for check in options.checks:
        with tempfile.TemporaryDirectory() as folder:
            CHECKS[check](options.data, Path(folder))
