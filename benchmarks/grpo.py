"""Measures what GRPO learns with its defaults, and its speed and memory beside TRL's, on a CPU.

    python -m benchmarks.grpo learning [--bases safetensors q8_0]
    python -m benchmarks.grpo speed [--peers plain compiled static continuous] [--length 32]

`learning` trains on the sums of docs/guides/rewards.md, and is measured on others. In `speed` both programs
sample word problems from one model, and every group has a signal, so that Zenith skips none.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.speed.programs import ALLOCATOR_SETTING, ZENITH, run_measured

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[1] / "examples"
PROMPTS, GENERATIONS, STEPS = 4, 8, 3  # of `speed`, whose first step warms up
PEERS: dict[str, dict[str, Any]] = {
    "plain": {},
    "compiled": {"torch_compile": True},
    "static": {"cache_implementation": "static"},
    "continuous": {"use_transformers_continuous_batching": True},
}


def word_problems(count: int) -> list[dict[str, Any]]:
    draw = random.Random(0)
    text = (
        "A baker makes {} rolls on Monday and {} rolls on Tuesday. She sells {} of them at the market, and "
        "gives {} to her neighbours. She packs the rest in bags of {}. How many full bags does she have?"
    )
    problems = (text.format(*(draw.randint(2, x) for x in (900, 900, 99, 30, 9))) for _ in range(count))
    return [{"prompt": [{"role": "user", "content": problem}]} for problem in problems]


def by_place(completions: list[Any], **_: Any) -> list[float]:
    """Gives no reply its group's mean, and teaches nothing."""
    return [at % 2 for at in range(len(completions))]


def train(folder: Path, **settings: Any) -> tuple[dict[str, Any], int]:
    """Returns the summary and the peak memory in bytes."""
    settings |= {"output_dir": folder, "device": "cpu"}
    _, memory = run_measured([*ZENITH, "train", "--use_lora", *(f"--{k}={v}" for k, v in settings.items())])
    return json.loads((folder / "summary.json").read_text()), memory


def learning(scratch: Path, model: str, bases: list[str]) -> None:
    for name in bases:
        base = model if name == "safetensors" else scratch / f"{name}.gguf"
        if base != model:
            run_measured([*ZENITH, "export", model, "--to=gguf", f"--quant={name}", f"--output={base}"])
        started = time.perf_counter()
        summary, _ = train(
            scratch / name,
            base_model=base,
            train_data=EXAMPLES / "sums.jsonl",
            eval_data=EXAMPLES / "sums_eval.jsonl",
            reward="number",
        )
        score = summary["objective_score"]
        print(
            f"{name}: reward {score['before']:.3f} to {score['after']:.3f} on {score['n']} held-out sums, "
            f"{(score['after'] - score['before']) / score['standard_error']:.1f} standard errors, "
            f"{summary['steps']} steps, {time.perf_counter() - started:.0f} s in all"
        )


def speed(scratch: Path, model: str, peers: list[str], length: int) -> None:
    rows = word_problems(PROMPTS * STEPS)
    (data := scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    _, memory = train(
        scratch / "zenith",
        train_data=data,
        base_model=model,
        reward=f"{__file__}:by_place",
        global_batch_size=PROMPTS,
        max_completion_length=length,
        learning_rate=1e-6,
        max_steps=STEPS,
        eval_fraction=0,
    )
    rows = list(map(json.loads, (scratch / "zenith/metrics.jsonl").read_text().splitlines()))
    seconds = [(b["tokens"] - a["tokens"]) / b["tokens_per_second"] for a, b in pairwise(rows)]
    ours = show("Zenith", seconds, [row["completion_length"] for row in rows[1:]], memory)
    for peer in peers:
        options = ["--peers", peer, f"--length={length}", f"--model={model}"]
        command = [sys.executable, "-m", "benchmarks.grpo", "trl", *options]
        output, peak = run_measured(command, {"GLIBC_TUNABLES": ALLOCATOR_SETTING})
        theirs = show(f"TRL, {peer}", *json.loads(output.splitlines()[-1]), peak)
        print(f"  Zenith is {ours / theirs:.1f} times as fast, in {memory / peak:.0%} of the memory")


def show(name: str, seconds: list[float], lengths: list[float], memory: int) -> float:
    rate = PROMPTS * GENERATIONS * sum(lengths) / sum(seconds)
    print(
        f"{name}: {statistics.fmean(seconds):.1f} s a step, {rate:.0f} reply tokens/s, {memory / 1e9:.2f} GB"
    )
    return rate


def trl(scratch: Path, model: str, peers: list[str], length: int) -> None:
    """Has bf16 weights where they are faster, no recomputation, and a group in each micro-batch."""
    import torch
    from benchmarks.speed.trl_job import Stopwatch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    in_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    config = GRPOConfig(
        str(scratch),
        use_cpu=True,
        bf16=in_bf16,
        model_init_kwargs={"dtype": torch.bfloat16 if in_bf16 else torch.float32},
        gradient_checkpointing=False,
        per_device_train_batch_size=GENERATIONS,
        gradient_accumulation_steps=PROMPTS,
        max_completion_length=length,
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **PEERS[peers[0]],
    )
    lora, stopwatch = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"), Stopwatch()
    data = Dataset.from_list(word_problems(PROMPTS * STEPS))
    trainer = GRPOTrainer(model, by_place, config, data, peft_config=lora, callbacks=[stopwatch])
    trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history[1:STEPS]]
    print(json.dumps([stopwatch.seconds[1:], lengths]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=["learning", "speed", "trl"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--bases", nargs="+", default=["safetensors", "q8_0"])
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=["plain", "compiled"], help="how TRL runs"
    )
    parser.add_argument("--length", type=int, default=32, help="the most tokens in a reply, in `speed`")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.part == "learning":
            learning(Path(scratch), arguments.model, arguments.bases)
        else:
            {"speed": speed, "trl": trl}[arguments.part](
                Path(scratch), arguments.model, arguments.peers, arguments.length
            )


if __name__ == "__main__":
    main()
