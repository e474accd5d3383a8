import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import zenith
from exportable import PROSE, WIDE, as_folder, as_stored, log_probs, random_model, trained_bpe, trained_pieces
from programs import llama_log_probs, llama_quantize, llama_tokenize
from running import contents, flags_of
from tiny import CHATML, EXAMPLE_CHATS, VOCABULARY, load_theirs, read_json, save_tiny
from zenith import InputError
from zenith.api.data import dump
from zenith.cli.app import run
from zenith.formats.gguf.container import read_contents
from zenith.formats.gguf.metadata import typed
from zenith.formats.gguf.pretokenizers import RULES
from zenith.formats.gguf.writer import plan_gguf
from zenith.formats.source import open_model

TEXT = EXAMPLE_CHATS.read_text()
LADDER = ["q4_0", "q4_k_m", "q5_k_m", "q6_k", "q8_0", "f16"]


@pytest.fixture(scope="module")
def f32_base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_tiny(folder / "hf", "llama", initializer_range=0.05, **WIDE)
    zenith.export(folder / "hf", to="gguf", output=folder / "base.gguf", quant="f32")
    return folder / "base.gguf"


@pytest.fixture(scope="module")
def q4_base(f32_base):
    return llama_quantize(f32_base, "q4_0")


@pytest.fixture(scope="module")
def tuned(q4_base, tmp_path_factory):
    """A QLoRA run so gentle that rounding to 4 bits takes much of it back."""
    folder = tmp_path_factory.mktemp("tuned") / "run"
    settings = {"learning_rate": 1e-4, "epochs": 1, "device": "cpu", "mixed_precision": "f32"}
    zenith.train(
        zenith.Recipe(
            base_model=q4_base, train_data=EXAMPLE_CHATS, use_qlora=True, output_dir=folder, **settings
        )
    )
    return folder


def test_a_run_from_a_gguf_writes_the_smallest_type_that_keeps_its_gain(tuned, tmp_path):
    summary = read_json(tuned / "summary.json")
    assert summary["outputs"] == ["adapter", "model.gguf", "Modelfile"]
    assert not list(tuned.glob(".*partial")) and not (tuned / "checkpoint-final").exists()
    chosen = LADDER.index(summary["gguf"]["quant"])
    assert chosen > 0
    for quant in LADDER[: chosen + 1]:
        written = zenith.export(tuned, to="gguf", output=tmp_path / quant, quant=quant)
        assert (written.base_loss, written.trained_loss) == (
            summary["eval_loss_before"],
            summary["gguf"]["trained_loss"],
        )
        assert (written.kept >= 0.9 and written.kl <= 0.02) == (quant == LADDER[chosen])
    assert written.exported_loss == pytest.approx(summary["gguf"]["exported_loss"])
    assert (tmp_path / quant).read_bytes() == (tuned / "model.gguf").read_bytes()


def test_an_export_that_erases_the_fine_tune_says_so_with_the_three_losses(tuned, tmp_path, capsys):
    assert (
        run(["export", str(tuned), "--to", "gguf", "--quant", "Q4_0", "--output", str(tmp_path / "q")]) == 0
    )
    shown = capsys.readouterr()
    base, trained, exported = map(
        float, re.search(r"base (\S+), trained (\S+), exported (\S+),", shown.out).groups()
    )
    assert exported - trained > 0.1 * (base - trained) > 0
    assert "Requantising to q4_0 can erase a fine-tune" in shown.err
    assert re.search(r"keeps only \d+% of the fine-tune's gain", shown.err)


def test_the_three_exports_of_a_run_are_one_model(tuned, q4_base, tmp_path):
    assert zenith.export(tuned, to="hf", output=tmp_path / "hf").kept == pytest.approx(1, abs=1e-3)
    zenith.export(tuned, to="gguf", output=tmp_path / "merged.gguf", quant="f32")
    zenith.export(tuned, to="gguf-lora", output=tmp_path / "lora.gguf")
    zenith.export(q4_base, to="gguf", output=tmp_path / "base.gguf", quant="f32")
    tokens, merged = llama_log_probs(tmp_path / "merged.gguf", TEXT)
    _, adapted = llama_log_probs(tmp_path / "base.gguf", TEXT, "--lora", tmp_path / "lora.gguf")
    _, base = llama_log_probs(tmp_path / "base.gguf", TEXT)
    expected = log_probs(load_theirs(tmp_path / "hf"), tokens)
    torch.testing.assert_close(merged, expected, rtol=0, atol=0.005)
    torch.testing.assert_close(adapted, expected, rtol=0, atol=0.005)
    assert (base - expected).abs().mean() > 0.01
    assert open_model(str(tmp_path / "hf")).tokenizer.encode(TEXT)[:64] == tokens


def test_the_report_of_a_run_names_the_type_and_the_way_to_the_adapter(recipe, q4_base, capsys):
    assert run(["train", *flags_of(recipe.but(base_model=q4_base, use_qlora=True))]) == 0
    report = capsys.readouterr().out
    assert re.search(r"model\.gguf is \w+, the smallest type that stays close", report)
    assert re.search(r"base \S+, trained \S+, exported \S+", report)
    assert f"ollama create my-model -f {recipe.output_dir}/Modelfile" in report
    assert "--to gguf-lora" in report


@pytest.mark.parametrize("method", [{}, {"use_lora": True}], ids=["full", "lora"])
def test_training_from_a_gguf_is_training_from_its_folder(method, recipe, f32_base, tmp_path):
    recipe = recipe.but(mixed_precision="f32", max_steps=3, epochs=None, learning_rate=3e-4, **method)
    zenith.train(recipe.but(base_model=f32_base.parent / "hf", output_dir=tmp_path / "from-folder"))
    zenith.train(recipe.but(base_model=f32_base))
    zenith.export(recipe.output_dir, to="hf", output=tmp_path / "hf")  # from before model.gguf's rounding
    expected = load_file(tmp_path / "from-folder" / "checkpoint-final" / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "hf" / "model.safetensors"), expected)


def test_a_run_s_final_model_is_measured_as_the_run_is(recipe, tmp_path):
    summary = zenith.train(recipe)
    written = zenith.export(Path(recipe.output_dir) / "checkpoint-final", to="gguf", output=tmp_path / "out")
    assert written.trained_loss == summary.eval_loss_after and written.kept >= 0.9


def test_llama_cpp_adds_a_bos_to_a_chat_only_where_training_did(recipe, tmp_path):
    """The template writes none. A GGUF base was served with one all the same, so it trains with one."""
    tokenizer = trained_bpe(bos=True, template=CHATML)
    folder = as_folder(random_model(), tmp_path / "hf", tokenizer)
    zenith.export(folder, to="gguf", output=tmp_path / "base.gguf")
    for base, has_bos in ((folder, False), (tmp_path / "base.gguf", True)):
        run = recipe.but(base_model=base, output_dir=tmp_path / f"run-{has_bos}", max_steps=1, epochs=None)
        zenith.train(run)
        zenith.export(run.output_dir, to="gguf", output=tmp_path / "out", quant="f16", overwrite=True)
        trained, served = next(dump(run)).input_ids, llama_tokenize(tmp_path / "out", "<|im_start|>user")
        assert trained[: len(served)].tolist() == served
        assert (served[0] == tokenizer.bos_token_id) == has_bos


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text"])
def test_a_gguf_s_tokenizer_gives_llama_cpp_s_ids_from_a_hugging_face_export(family, tmp_path):
    tokenizer = trained_bpe(RULES["qwen2"].build()) if family == "qwen2" else trained_pieces()
    stored = as_stored(random_model(family), tokenizer)
    plan = plan_gguf(stored)
    prefixed = typed({"tokenizer.ggml.add_space_prefix": family == "llama"})
    replace(plan, metadata=plan.metadata | prefixed).write(tmp_path / "model.gguf", "f16")
    zenith.export(tmp_path / "model.gguf", to="hf", output=tmp_path / "hf")
    text = f" {PROSE[:500]}<|im_end|>and  12 on"
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode(text) == llama_tokenize(
        tmp_path / "model.gguf", text
    )


def test_with_nothing_held_out_the_type_is_q8_0(recipe, q4_base):
    summary = zenith.train(recipe.but(base_model=q4_base, eval_fraction=0, max_steps=1, epochs=None))
    assert summary.gguf == zenith.Export("q8_0")


def test_a_run_whose_base_or_data_is_gone_still_exports(recipe, q4_base, tmp_path, caplog):
    base, data = shutil.copy(q4_base, tmp_path), shutil.copy(EXAMPLE_CHATS, tmp_path)
    zenith.train(recipe.but(base_model=base, train_data=data, use_qlora=True))
    Path(base).unlink()
    Path(data).unlink()
    assert zenith.export(recipe.output_dir, to="ollama", output=tmp_path / "out").exported_loss is None
    assert "is gone or has changed" in caplog.text and "is not measured" in caplog.text
    run_s, exported = (open_model(str(path)) for path in (recipe.output_dir, tmp_path / "out" / "model.gguf"))
    assert exported.fingerprint() == run_s.fingerprint()


def test_a_gguf_goes_to_ollama_in_the_types_that_it_has(f32_base, tmp_path):
    base = llama_quantize(f32_base, "q3_k_m")
    assert zenith.export(base, to="ollama", output=tmp_path / "out").quant is None
    assert (
        open_model(str(tmp_path / "out" / "model.gguf")).fingerprint() == open_model(str(base)).fingerprint()
    )
    assert (tmp_path / "out" / "Modelfile").read_text().startswith("FROM ./model.gguf\nTEMPLATE ")


@pytest.mark.parametrize("method", [{}, {"use_lora": True}], ids=["full", "lora"])
def test_a_tied_head_and_new_tokens_survive_every_format(method, recipe, tmp_path):
    base = save_tiny(tmp_path / "base", "llama", chat=False, tie_word_embeddings=True)
    zenith.train(recipe.but(base_model=base, **method))
    zenith.export(recipe.output_dir, to="gguf", output=tmp_path / "model.gguf", quant="f32")
    zenith.export(tmp_path / "model.gguf", to="hf", output=tmp_path / "back")
    tokens, theirs = llama_log_probs(tmp_path / "model.gguf", "<|im_start|>" + TEXT)
    assert theirs.shape[1] == VOCABULARY + 2
    for folder in (Path(recipe.output_dir) / "checkpoint-final", tmp_path / "back"):
        torch.testing.assert_close(theirs, log_probs(load_theirs(folder), tokens), rtol=0, atol=0.01)
    assert (
        read_contents(tmp_path / "model.gguf").metadata.get("tokenizer.ggml.eos_token_id", int)
        == VOCABULARY + 1
    )


def test_an_adapter_that_llama_cpp_cannot_apply_is_not_offered(recipe, tmp_path, capsys):
    zenith.export(save_tiny(tmp_path / "hf", "glm4"), to="gguf", output=tmp_path / "base.gguf")
    short = recipe.but(base_model=tmp_path / "base.gguf", use_lora=True, max_steps=2, epochs=None)
    assert run(["train", *flags_of(short.but(keep="last"))]) == 0
    report = capsys.readouterr().out
    assert "model.gguf" in report and "gguf-lora" not in report
    with pytest.raises(InputError, match="cannot apply an adapter to"):
        zenith.export(recipe.output_dir, to="gguf-lora", output=tmp_path / "lora.gguf")


def test_an_adapter_with_new_tokens_is_not_offered_for_the_untouched_base(recipe, tmp_path, capsys):
    zenith.export(save_tiny(tmp_path / "hf", "llama", chat=False), to="gguf", output=tmp_path / "base.gguf")
    assert run(["train", *flags_of(recipe.but(base_model=tmp_path / "base.gguf", use_qlora=True))]) == 0
    assert "gguf-lora" not in capsys.readouterr().out
    assert "<|im_end|>" in (Path(recipe.output_dir) / "Modelfile").read_text()
    with pytest.raises(InputError, match=r"adds tokens.*--to gguf"):
        zenith.export(recipe.output_dir, to="gguf-lora", output=tmp_path / "lora.gguf")


def test_llama_3_s_rope_tensor_comes_back_as_parameters_in_both_layouts(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 32
    model = random_model(rope_parameters=scaling | {"rope_theta": 500.0})
    zenith.export(as_folder(model, tmp_path / "hf"), to="gguf", output=tmp_path / "model.gguf", quant="f32")
    zenith.export(tmp_path / "model.gguf", to="hf", output=tmp_path / "back")
    config = read_json(tmp_path / "back" / "config.json")
    assert (config["rope_scaling"], config["rope_theta"]) == (scaling, 500.0)
    tokens, theirs = llama_log_probs(tmp_path / "model.gguf", PROSE)
    torch.testing.assert_close(theirs, log_probs(load_theirs(tmp_path / "back"), tokens), rtol=0, atol=0.01)


def test_train_says_before_it_starts_that_a_model_cannot_go_to_gguf(recipe, tmp_path, caplog):
    caplog.set_level("INFO", "zenith")
    zenith.train(recipe.but(base_model=save_tiny(tmp_path / "gpt2", "gpt2"), max_steps=1, epochs=None))
    assert caplog.text.index("cannot be exported to GGUF or Ollama") < caplog.text.index("Training ")
    with pytest.raises(InputError, match="it is a gpt2"):
        zenith.export(recipe.output_dir, to="ollama", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("to", "output", "options", "message"),
    [
        ("gguf", "old.gguf", {}, "no record that `zenith export` wrote it"),
        ("gguf", "notes", {}, "names a file, such as"),
        ("hf", "old.gguf", {}, "names a folder"),
        ("hf", "notes", {"overwrite": True}, "todo.txt is in the way"),
        ("hf", "model", {"overwrite": True}, "which it is made from"),
        ("hf", "new", {"quant": "q4_0"}, "Use f32, f16 or bf16"),
        ("gguf", "new", {"quant": "q3"}, "quant cannot be 'q3'.*q4_k_m"),
        ("gguf", "old.gguf/new", {}, "cannot be written"),
        ("gguf-lora", "new", {}, "holds no adapter"),
    ],
)
def test_a_wrong_request_loses_nothing(to, output, options, message, tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path / "model")
    (tmp_path / "old.gguf").write_text("old")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "todo.txt").write_text("keep")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        zenith.export(tmp_path / "model", to=to, output=tmp_path / output, **options)
    assert contents(tmp_path) == before


def test_overwrite_replaces_an_earlier_export(tiny_llama, tmp_path, capsys):
    command = ["export", str(tiny_llama), "--to", "hf", "--output", str(tmp_path / "out"), "--json"]
    assert [run(command), run(command), run([*command, "--overwrite", "--quant", "bf16"])] == [0, 2, 0]
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["quant"] == "bf16"
    assert read_json(tmp_path / "out" / "config.json")["dtype"] == "bfloat16"


def test_a_truncated_base_is_exit_2_and_leaves_no_run(recipe, q4_base, tmp_path, capsys):
    (tmp_path / "half").write_bytes(q4_base.read_bytes()[:300_000])
    assert run(["train", *flags_of(recipe.but(base_model=tmp_path / "half"))]) == 2
    assert "half is truncated" in capsys.readouterr().err
    assert not Path(recipe.output_dir).exists()
