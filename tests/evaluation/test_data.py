import hashlib
import io
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import ClassVar

import pyarrow as pa
import pytest
from pyarrow import parquet

from benchmarking import DOUBLE, SHOTS, SUMS, score, score_replies, write_lines, write_sums
from zenith import InputError
from zenith.evaluation.data import BenchmarkData, parse_paths

TASKS = [{"task_id": n, "text": f"{n}", "code": "", "test_list": ["assert 1"]} for n in range(1, 13)]
LOAD_ALL = """
from zenith.evaluation.data import BENCHMARKS, BenchmarkData
for name, benchmark in BENCHMARKS.items():
    data = BenchmarkData.load(name, {})
    print(name, len(data.items), len(data.shots(benchmark.protocols["plain"].shots)))
"""


def as_parquet(rows):
    parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


class StandInHub(BaseHTTPRequestHandler):
    files: ClassVar = {
        "openai/gsm8k/main/test-00000-of-00001.parquet": as_parquet(SUMS),
        "openai/gsm8k/main/train-00000-of-00001.parquet": as_parquet(SHOTS),
        "openai/openai_humaneval/openai_humaneval/test-00000-of-00001.parquet": as_parquet([DOUBLE]),
        "google-research-datasets/mbpp/full/test-00000-of-00001.parquet": as_parquet(TASKS[10:]),
        "google-research-datasets/mbpp/full/prompt-00000-of-00001.parquet": as_parquet(TASKS[:10]),
        "HuggingFaceH4/MATH-500/test.jsonl": b'{"problem": "?", "solution": "1", "answer": "1"}\n',
    }

    def do_HEAD(self):
        content = self.files.get(self.path.removeprefix("/datasets/").replace("/resolve/main/", "/"), b"")
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def test_data_comes_from_the_hub_and_then_from_its_cache(tmp_path):
    def load_all(**changes):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": address, "no_proxy": "127.0.0.1"} | changes
        return subprocess.run(
            [sys.executable, "-c", LOAD_ALL], env=environment, capture_output=True, text=True
        )

    with HTTPServer(("127.0.0.1", 0), StandInHub) as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        refusal, first = load_all(HF_HUB_OFFLINE="1").stderr, load_all()
        hub.shutdown()
    assert "cannot be fetched from the hub" in refusal and "--benchmark_data humaneval=PATH" in refusal
    assert first.stdout == "humaneval 1 0\nmbpp 2 3\ngsm8k 12 5\nmath 1 4\n", first.stderr
    assert load_all(HF_HUB_OFFLINE="1").stdout == first.stdout


def test_shots_lie_beside_the_test_file_or_are_named(tmp_path):
    test_file = write_sums(tmp_path)
    for entries in ([str(tmp_path)], [str(test_file)], [f"gsm8k={test_file}"]):
        data = BenchmarkData.load("gsm8k", parse_paths(entries, ["gsm8k"]))
        assert (len(data.items), data.shots(1)[0].question) == (12, "Halve 0.")
    other = write_lines(tmp_path / "mine.jsonl", [SUMS[0], SHOTS[3]])
    data = BenchmarkData.load("gsm8k", parse_paths([f"gsm8k={test_file}", f"gsm8k_shots={other}"], ["gsm8k"]))
    assert data.shots(1)[0].question == "Halve 6."
    with pytest.raises(InputError, match=r"not test items\. Pass --shots 1"):
        data.shots(2)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("gsm=.", "Did you mean gsm8k"),
        ("gsm8k=missing.jsonl", "does not exist"),
        ("gsm8k=", "does not exist"),
        (__file__, "Write NAME=PATH"),
    ],
)
def test_a_wrong_entry_is_refused(entry, message):
    with pytest.raises(InputError, match=message):
        parse_paths([entry], ["gsm8k", "math"])


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("gsm8k", [SUMS[0], {"question": "?"}], 'line 2: "answer" is missing'),
        ("gsm8k", [SUMS[0], {"question": "?", "answer": "many"}], "line 2: its answer ends in no number"),
        ("gsm8k", [], "holds no test item"),
        ("mbpp", TASKS[:10], "holds no test item"),
        ("mbpp", [TASKS[11] | {"test_list": []}], "not a list of assertions"),
        ("humaneval", [DOUBLE, DOUBLE], "holds a task twice"),
    ],
)
def test_wrong_data_is_refused_with_its_place(name, rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        BenchmarkData.load(name, {name: write_lines(tmp_path / "data.jsonl", rows)})


def test_completions_must_fit_the_benchmark(tmp_path):
    data = write_sums(tmp_path)
    with pytest.raises(InputError, match=r"has 5 completions, and gsm8k takes 12.*--limit 5"):
        score_replies("gsm8k", data, ["1"] * 5, tmp_path)
    with pytest.raises(InputError, match="has 13 completions"):
        score_replies("gsm8k", data, ["1"] * 13, tmp_path)
    with pytest.raises(InputError, match='line 2: "completion" is missing or is not text'):
        score_replies("gsm8k", data, ["1", None], tmp_path)
    with pytest.raises(InputError, match=r"missing\.jsonl cannot be read"):
        score("gsm8k", data, completions=tmp_path / "missing.jsonl")
    for count in (4, 12):
        result = score_replies("gsm8k", data, ["1"] * count, tmp_path, limit=4)
        assert (result.score, result.n) == (0.25, 4)
