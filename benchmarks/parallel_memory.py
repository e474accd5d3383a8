"""The peak memory of a rank under each kind of parallelism, beside what `zenith plan` says.

    python benchmarks/parallel_memory.py

Each run is two steps of all weights of gpt-100m in f32, on two samples of 1,024 tokens. Exits with 1 unless
every split needs less than one process, and is within 15% of its plan.
"""

import json
import shlex
import subprocess
import sys
import tempfile

import zenith
from zenith.spec.wording import as_flags

BOUND = 0.15
RUN = zenith.Recipe(
    architecture="gpt-100m",
    mock_data=True,
    max_steps=2,
    global_batch_size=2,
    device="cpu",
    mixed_precision="f32",
)
LAYOUTS = {
    "one process": {},
    "sharded": {"shard": True},
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "context": {"context_parallel_size": 2},
}


def peak(recipe: zenith.Recipe, ranks: int) -> int:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        flags = shlex.split(as_flags(recipe.but(output_dir=folder).asked()))
        command = [*torchrun, f"--nproc_per_node={ranks}", "-m", "zenith", "train", *flags, "--json"]
        return json.loads(subprocess.check_output([sys.executable, *command]))["peak_memory_bytes"]


def main() -> None:
    print("| Layout | Ranks | Planned GB | Measured GB |\n|---|---|---|---|")
    figures = []
    for name, settings in LAYOUTS.items():
        recipe, ranks = RUN.but(**settings), 2 if settings else 1
        planned, measured = (
            zenith.plan(recipe, hardware="1TB", devices=ranks).memory_bytes,
            peak(recipe, ranks),
        )
        figures.append((planned, measured))
        print(f"| {name} | {ranks} | {planned / 1e9:.2f} | {measured / 1e9:.2f} |", flush=True)
    falls = all(measured < figures[0][1] for _, measured in figures[1:])
    sys.exit(0 if falls and all(abs(planned / measured - 1) <= BOUND for planned, measured in figures) else 1)


if __name__ == "__main__":
    main()
