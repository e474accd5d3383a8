import json
import subprocess
import sys

import zenith
from benchmarking import SUMS, write_lines, write_sums
from running import flags_of
from zenith.cli.app import run


def test_completions_are_scored_without_torch(tmp_path):
    replies = write_lines(tmp_path / "replies.jsonl", [{"completion": row["answer"]} for row in SUMS[:3] * 4])
    flags = [
        "--completions",
        replies,
        "--benchmarks",
        "gsm8k",
        "--benchmark_data",
        f"gsm8k={write_sums(tmp_path)}",
    ]
    command = [sys.executable, "-X", "importtime", "-m", "zenith", "eval", *flags, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (result,) = json.loads(done.stdout)["benchmarks"].values()
    assert (result["score"], result["n"]) == (0.25, 12) and result["interval"][0] < 0.25 < result["interval"][
        1
    ]
    assert "| torch\n" not in done.stderr.replace("  ", "")


def test_a_run_and_its_gguf_are_compared_and_the_run_reports_its_scores(recipe, tmp_path, capsys):
    recipe = recipe.but(use_lora=True, max_steps=2, keep="last")
    zenith.train(recipe)
    zenith.export(recipe.output_dir, to="gguf", output=tmp_path / "model.gguf", quant="q8_0")
    flags = ["--model_path", recipe.output_dir, "--baseline", str(tmp_path / "model.gguf"), "--limit", "4"]
    flags += ["--benchmarks", "gsm8k", "--benchmark_data", str(write_sums(tmp_path)), "--shots", "1"]
    assert run(["eval", *flags, "--max_new_tokens", "4"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines == [
        "gsm8k: accuracy 0.0% (95% CI 0.0 to 49.0), n = 4; chat, 1-shot",
        "  baseline 0.0% (95% CI 0.0 to 49.0); chat",
        "  difference +0.0 points (paired 95% CI -32.7 to +32.7): inconclusive",
    ]
    assert run(["train", *flags_of(recipe)]) == 0
    assert "\n".join(lines) in capsys.readouterr().out


def test_wrong_input_is_one_message(capsys):
    for flags, message in [
        ([], "nothing to measure"),
        (["--model_path", "m", "--benchmarks", "mmlu"], "gsm8k"),
        (["--completions", "c", "--benchmarks", "gsm8k", "math"], "one benchmark"),
        (["--perplexity", "text"], "--model_path"),
    ]:
        assert run(["eval", *flags]) == 2
        assert message in capsys.readouterr().err
