"""Judges our GGUF files of SmolLM2-135M by llama.cpp's own perplexity.

    python benchmarks/gguf_quality.py --data FOLDER [--parts perplexity types fine-tune]

FOLDER holds WikiText-2's wiki.test.raw and wiki.valid.raw. llama.cpp comes from PATH or .ci/install-tools.
"""

import argparse
import sys
import tempfile
from functools import cache
from pathlib import Path

import zenith

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from programs import llama_perplexity, llama_quantize

MODEL = "HuggingFaceTB/SmolLM2-135M"
CONTEXT, CHUNKS = 512, 20
STANDARD_JOB = {"lora_r": 16, "batch_size": 4, "max_seq_length": 512, "max_steps": 40}
MEASURED_BRIEFLY = {"eval_batches": 4, "eval_every": 40}


@cache
def judged(model: Path, data: Path) -> float:
    return llama_perplexity(model, data / "wiki.valid.raw", CONTEXT, CHUNKS)


def perplexity(f32: Path, data: Path) -> None:
    theirs = judged(f32, data)
    print(f"llama-perplexity: {theirs:.4f}")
    for precision in ("f32", "bf16"):
        settings = {"max_seq_length": CONTEXT, "limit": CHUNKS, "mixed_precision": precision}
        ours = zenith.evaluate(f32, perplexity=data / "wiki.valid.raw", **settings).perplexity
        print(f"zenith eval in {precision}: {ours:.4f} ({ours / theirs - 1:+.2%})")


def types(f32: Path, data: Path) -> None:
    for quant in ("q4_k_m", "q5_k_m", "q6_k"):
        ours = f32.with_name(f"ours-{quant}.gguf")
        zenith.export(f32, to="gguf", output=ours, quant=quant)
        for maker, file in (("zenith", ours), ("llama-quantize", llama_quantize(f32, quant))):
            print(f"{quant} by {maker}: {judged(file, data):.4f}, {file.stat().st_size:,} bytes")


def fine_tune(f32: Path, data: Path) -> None:
    for base, method in ((llama_quantize(f32, "q4_k_m"), "use_qlora"), (f32, "use_lora")):
        run = f32.parent / method
        settings = {**STANDARD_JOB, **MEASURED_BRIEFLY, method: True, "train_data": data / "wiki.test.raw"}
        written = zenith.train(zenith.Recipe(base_model=base, output_dir=run, **settings)).gguf
        print(f"{base.name}, {method}: {judged(base, data):.4f} -> {judged(run / 'model.gguf', data):.4f}")
        print(f"  {written}, which keeps {written.kept:.0%} of the held-out gain")


def main() -> None:
    parts = {"perplexity": perplexity, "types": types, "fine-tune": fine_tune}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        f32 = Path(scratch) / "SmolLM2-135M.gguf"
        zenith.export(MODEL, to="gguf", output=f32, quant="f32")
        for part in arguments.parts:
            parts[part](f32, arguments.data)


if __name__ == "__main__":
    main()
