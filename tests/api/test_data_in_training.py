"""Streaming and the filter, through a real run."""

import json

import pytest
from safetensors.torch import load_file

import zenith
from corpora import sums, write_jsonl
from zenith.corpus import streaming


def test_a_stream_saves_at_a_bad_row_and_goes_on_to_the_weights_of_an_unbroken_run(
    recipe, tmp_path, monkeypatch
):
    monkeypatch.setattr(streaming, "FIRST_BLOCK", 100)
    path = write_jsonl(tmp_path / "a.jsonl", [*sums(110), "broken", *sums(40, 110)])
    asked = recipe.but(train_data=path, streaming=True, epochs=None, max_steps=7, global_batch_size=20)
    with pytest.raises(zenith.InputError, match="line 111"):
        zenith.train(asked)
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["steps"] == 4
    zenith.train(asked.but(skip_bad_rows=True))
    zenith.train(asked.but(skip_bad_rows=True, output_dir=tmp_path / "unbroken"))
    resumed, unbroken = (
        load_file(tmp_path / run / "checkpoint-final" / "model.safetensors") for run in ("run", "unbroken")
    )
    assert all(resumed[name].equal(unbroken[name]) for name in unbroken)
    assert "resum" in (tmp_path / "run" / "events.jsonl").read_text()
    assert json.loads((tmp_path / "run" / "dropped.jsonl").read_text())["place"] == "line 111"


def test_streaming_needs_max_steps(recipe):
    with pytest.raises(zenith.InputError, match="max_steps"):
        zenith.train(recipe.but(streaming=True))
