import json
import platform
import subprocess

import pytest

import zenith
from running import command_for

DEEP_AND_NARROW = {
    "extends": "gpt-4m",
    "num_hidden_layers": 32,
    "hidden_size": 64,
    "intermediate_size": 1024,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is kept")
def test_recomputed_layers_do_not_leave_the_heap_full_of_holes(tmp_path):
    recipe = zenith.Recipe(
        architecture=DEEP_AND_NARROW,
        mock_data=True,
        max_seq_length=4096,
        global_batch_size=1,
        max_steps=1,
        gradient_checkpointing=True,
        device="cpu",
        output_dir=tmp_path,
    )
    command = command_for(recipe.but(architecture=None))
    subprocess.run([*command, "--architecture", json.dumps(DEEP_AND_NARROW)], check=True, capture_output=True)
    peak = json.loads((tmp_path / "summary.json").read_text())["peak_memory_bytes"]
    assert peak < 1.15 * zenith.plan(recipe, hardware="8GB").memory_bytes
