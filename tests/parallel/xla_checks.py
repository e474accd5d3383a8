"""`make test-xla` runs these under torch-xla's CPU runtime. pytest does not find them by itself."""

import os
import subprocess

import pytest
import torch
from torch_xla.debug import metrics

import zenith
from running import command_for, final_weights, metrics_of
from tiny import EXAMPLE_CHATS, save_tiny

LORA = {"use_lora": True, "lora_dropout": 0.1, "gradient_checkpointing": True}


@pytest.fixture
def on_cpu(tmp_path):
    return zenith.Recipe(
        base_model=save_tiny(tmp_path / "base", "mistral", sliding_window=20, tie_word_embeddings=True),
        train_data=EXAMPLE_CHATS,
        output_dir=tmp_path / "cpu",
        **{"device": "cpu", "mixed_precision": "f32", "compile": "off", "learning_rate": 3e-3, "eps": 1e-5},
        **{"max_steps": 6, "global_batch_size": 3, "eval_every": 3},
    )


def assert_same(one, other):
    for ours, theirs in zip(metrics_of(one), metrics_of(other), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    torch.testing.assert_close(final_weights(one), final_weights(other), atol=1e-4, rtol=0)


def compilations():
    return (metrics.metric_data("CompileTime") or [0])[0]


@pytest.mark.parametrize("method", [{}, LORA, {"use_qlora": True}], ids=["full", "lora", "qlora"])
def test_it_matches_the_cpu_and_stops_compiling(on_cpu, method, tmp_path):
    on_cpu = on_cpu.but(**method)
    on_xla = on_cpu.but(device="xla", compile="auto", output_dir=tmp_path / "xla")
    before = compilations()
    assert zenith.train(on_xla).replies == zenith.train(on_cpu).replies
    first = compilations()
    for recipe in (on_cpu, on_xla):
        zenith.train(recipe.but(max_steps=12))
    resumed = compilations()
    for recipe in (on_cpu, on_xla):
        zenith.train(recipe.but(max_steps=36))
    assert_same(on_xla, on_cpu)
    print(f"graphs by steps 6, 12 and 36: {first - before}, {resumed - before}, {compilations() - before}")
    assert compilations() - resumed <= 4


def test_one_process_divides_the_model_over_four_chips(on_cpu, tmp_path):
    zenith.train(on_cpu)
    on_xla = on_cpu.but(device="xla", compile="auto", output_dir=tmp_path / "xla")
    on_xla = on_xla.but(tensor_parallel_size=2, shard=True)
    subprocess.run(command_for(on_xla), env=os.environ | {"CPU_NUM_DEVICES": "4"}, check=True)
    assert_same(on_xla, on_cpu)
