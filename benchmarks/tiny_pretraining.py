"""Pretrains recipes/tiny-stories.yaml, exports it to GGUF, and tries the file in the real llama.cpp.

    python benchmarks/tiny_pretraining.py STORIES.txt [settings of `zenith train`]

Exits with 1 unless the held-out loss is under 3.5 within 10 minutes, and llama.cpp tokenises alike.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

import zenith

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

from programs import llama_complete, llama_tokenize  # noqa: E402

LOSS_BOUND, SECONDS_BOUND = 3.5, 600
OPENING = "Once upon a time"


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    stories, *settings = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        run, gguf = Path(scratch) / "run", Path(scratch) / "model.gguf"
        command = [sys.executable, "-m", "zenith", "train", ROOT / "recipes" / "tiny-stories.yaml", "--json"]
        started = time.perf_counter()
        output = subprocess.check_output([*command, "--train_data", stories, "--output_dir", run, *settings])
        summary, seconds = json.loads(output), time.perf_counter() - started
        zenith.export(run, to="gguf", output=gguf, quant="q8_0")
        text = Path(stories).read_text(encoding="utf-8", errors="ignore")[:200_000]
        ids = AutoTokenizer.from_pretrained(run / "checkpoint-final").encode(text)
        alike = llama_tokenize(gguf, text) == ids
        story = llama_complete(gguf, OPENING, "-n", 120, "-c", 256, "--temp", 0.6, "--seed", 1, "-t", 1)
    loss, speed, peak = (
        summary[key] for key in ("eval_loss_after", "tokens_per_second", "peak_memory_bytes")
    )
    print(f"Held-out loss {loss:.2f} after {summary['steps']} steps, in {seconds:.0f} s.")
    print(f"{speed:,.0f} tokens/s, peak memory {peak / 1e9:.1f} GB.")
    print(f"llama.cpp gives {'the same' if alike else 'OTHER'} {len(ids):,} tokens, and writes:")
    print(f"{OPENING}... {story}")
    sys.exit(0 if alike and loss < LOSS_BOUND and seconds <= SECONDS_BOUND else 1)


if __name__ == "__main__":
    main()
