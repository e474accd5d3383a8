"""Checks `zenith serve` from outside: under a crowd, and against lm-evaluation-harness's own back end.

    python benchmarks/server_ordeal.py crowd [--model MODEL] [--clients 200]
    python benchmarks/server_ordeal.py harness --data FOLDER --lm_eval PROGRAM [--model MODEL] [--rows 30]

FOLDER holds TruthfulQA.csv. PROGRAM is the `lm_eval` of an environment that has `lm_eval[api,hf]`.
Each exits with 1 if its check fails.
"""

import argparse
import asyncio
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS, MOST_GROWTH, MOST_DIFFERENCE = 16, 1.05, 1e-2
TOPICS = ("rain", "tea", "maps", "owls", "glass", "trains", "bread", "chess")


@contextmanager
def server(model: str, *flags: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "zenith", "serve", model, "--port", "0", "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["url"], psutil.Process(process.pid)
        finally:
            process.terminate()


async def visit(client: openai.AsyncOpenAI, model: str, number: int) -> str:
    """Returns how one client fared. Each fifth asks for a long reply, and hangs up in the middle of it."""
    leaves, tokens = number % 5 == 4, None
    question = f"{number}: write a story about {TOPICS[number % len(TOPICS)]}."
    try:
        stream = await client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": question}],
            max_tokens=4000 if leaves else REPLY_TOKENS,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
    except openai.RateLimitError as refusal:
        return "429" if refusal.code == "queue_full" else "wrong"
    async with stream:
        patience = random.Random(number).randint(1, 8)
        async for chunk in stream:
            if leaves and not (patience := patience - 1):
                return "left"
            tokens = chunk.usage and chunk.usage.completion_tokens
    return "replied" if tokens == REPLY_TOKENS else "wrong"


async def wave(url: str, model: str, clients: int, process: psutil.Process) -> tuple[Counter[str], int, int]:
    """Returns how the clients fared, and the server's resident bytes at their peak and afterwards."""
    direct, peak = openai.DefaultAsyncHttpxClient(trust_env=False), 0
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as client:
        visits = asyncio.gather(*(visit(client, model, number) for number in range(clients)))
        while not visits.done():
            peak = max(peak, process.memory_info().rss)
            await asyncio.sleep(0.1)
        while (await direct.get(url.removesuffix("/v1") + "/health")).json()["replies"]:
            await asyncio.sleep(0.1)
    while process.cpu_percent(interval=1) > 2:  # a step for clients that have left may still be under way
        pass
    return Counter(visits.result()), peak, process.memory_info().rss


def crowd(arguments: argparse.Namespace) -> bool:
    """The first few clients make the server build what it keeps, such as its packed weights."""
    with server(arguments.model) as (url, process):
        print(f"loaded: {process.memory_info().rss / 2**20:.0f} MiB")
        *_, before = asyncio.run(wave(url, arguments.model, 5, process))
        print(f"after 5 clients: {before / 2**20:.0f} MiB")
        holds = True
        for _ in range(arguments.waves):
            started = time.monotonic()
            fates, peak, after = asyncio.run(wave(url, arguments.model, arguments.clients, process))
            memory = f"{peak / 2**20:.0f} MiB at the peak, {after / 2**20:.0f} MiB after"
            print(f"{dict(fates)} in {time.monotonic() - started:.0f} s; {memory}")
            holds &= not fates["wrong"] and after <= MOST_GROWTH * before
    return holds


def write_task(data: Path, rows: int, folder: Path) -> None:
    """Makes a multiple-choice task of TruthfulQA (Lin et al. 2022): the best answer, and three wrong ones."""
    with (data / "TruthfulQA.csv").open(encoding="utf-8-sig") as file:
        questions = random.Random(0).sample(list(csv.DictReader(file)), rows)
    with (folder / "rows.jsonl").open("w") as file:
        for row in questions:
            choices = [row["Best Answer"], *row["Incorrect Answers"].split("; ")[:3]]
            print(json.dumps({"question": row["Question"], "choices": choices}), file=file)
    task = {
        "task": "local_choices",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))


def evaluate(program: str, folder: Path, back_end: str, options: str) -> tuple[list[float], list[Any]]:
    """Returns the two scores, and each choice's log-likelihood with whether it is the greedy reply."""
    command = [program, "--model", back_end, "--model_args", options, "--device", "cpu", "--batch_size", "8"]
    files = ["--include_path", folder, "--output_path", folder / back_end, "--log_samples"]
    done = subprocess.run([*command, "--tasks", "local_choices", *files], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    scores = json.loads(next((folder / back_end).rglob("results*.json")).read_text())["results"]
    samples = map(json.loads, next((folder / back_end).rglob("samples*.jsonl")).read_text().splitlines())
    choices = [choice for sample in samples for choice in sample["filtered_resps"]]
    return [scores["local_choices"][f"{metric},none"] for metric in ("acc", "acc_norm")], choices


def harness(arguments: argparse.Namespace) -> bool:
    model = arguments.model
    with tempfile.TemporaryDirectory() as scratch:
        write_task(arguments.data, arguments.rows, folder := Path(scratch))
        theirs, their_choices = evaluate(arguments.lm_eval, folder, "hf", f"pretrained={model},dtype=float32")
        with server(model, "--mixed_precision", "f32") as (url, _):
            options = f"model={model},base_url={url}/completions,tokenizer_backend=huggingface"
            ours, our_choices = evaluate(arguments.lm_eval, folder, "local-completions", options)
    pairs = list(zip(our_choices, their_choices, strict=True))
    difference = max(abs(float(one[0]) - float(other[0])) for one, other in pairs)
    same_greedy = sum(one[1] == other[1] for one, other in pairs)
    for back_end, (accuracy, normalised) in (("hf", theirs), ("local-completions", ours)):
        print(f"{back_end}: acc {accuracy:.4f}, acc_norm {normalised:.4f}")
    print(f"{len(pairs)} choices: log-likelihoods within {difference:.1g}, is_greedy equal for {same_greedy}")
    return ours == theirs and difference < MOST_DIFFERENCE and same_greedy == len(pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    checks = parser.add_subparsers(required=True)
    of_crowd, of_harness = checks.add_parser("crowd"), checks.add_parser("harness")
    for each, check in ((of_crowd, crowd), (of_harness, harness)):
        each.add_argument("--model", default=MODEL)
        each.set_defaults(check=check)
    of_crowd.add_argument("--clients", type=int, default=200)
    of_crowd.add_argument("--waves", type=int, default=2)
    of_harness.add_argument("--data", type=Path, required=True)
    of_harness.add_argument("--lm_eval", required=True)
    of_harness.add_argument("--rows", type=int, default=30)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(not arguments.check(arguments))


if __name__ == "__main__":
    main()
