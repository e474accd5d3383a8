import pytest

from benchmarking import failures, score_replies, write_lines
from tiny import read_lines
from zenith.evaluation.data import BenchmarkData

RIGHT = [
    ("She makes $18.00", "18"),
    ("#### $18.00", "18"),
    ("That is 1,200 in all", "1200"),
    ("#### 1200", "1,200"),
    ("It falls to -3", "-3"),
    ("#### \u22123.", "-3"),
    ("He is left with -$3.", "-3"),
    ("She has 18.", "18"),
    ("The total is **$1,200.50**.", "1200.5"),
    ("It weighs .5 kg", "0.5"),
    ("The days are 1,2,3", "3"),
    ("So she has 21-3", "3"),
    ("<think>Is it 5?\n#### 5</think>It is 18.", "18"),
    ("Perhaps 7.</think>\n18", "18"),
    ("9 * 2 = 18\n#### 18\n\nQuestion: Tom has 5 cats.\nAnswer: 5\n#### 5", "18"),
    ("She has 18.\n\nQuestion: Tom has 5 cats. How many legs?", "18"),
    ("She has 18.\nQ: And Tom?\nA: 5", "18"),
    ("She has 18.\n**Problem 2:** Tom has 5.", "18"),
    ("Question: What are 9 twos?\nAnswer: 18", "18"),
    ("Let us see.\n**Question:** What are 9 twos?\nThey are 18.", "18"),
    ("#### 1. Count the eggs\n9 eggs\n#### 2. Sell them\nShe makes 18 dollars.", "18"),
    ("#### 18 dollars, over 7 days", "18"),
    ("So she makes \\(\\boxed{\\$1{,}200}\\) in 7 days.", "1200"),
    ("The answer is 18, after 3 days.", "18"),
    ("The answer is 9 * 2 = 18.", "18"),
]
WRONG = [
    ("", "18"),
    ("I cannot say.", "18"),
    ("It is 180", "18"),
    ("It is 18.5", "18"),
    ("It is 3", "-3"),
    ("It is -3", "3"),
    ("It is 1,200", "200"),
    ("9 * 2 = 18\n#### 19", "18"),
    ("<think>It may be 18", "18"),
    ("<think>18</think>I do not know.", "18"),
    ("It is 7.\nQuestion: Again?\n#### 18", "18"),
    ("I cannot say.\nQuestion: Tom has some.\n#### 18", "18"),
]


@pytest.mark.parametrize(("cases", "is_right"), [(RIGHT, True), (WRONG, False)])
def test_answers_compare_as_numbers(cases, is_right, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"question": "?", "answer": f"#### {x}"} for _, x in cases])
    failed = failures(score_replies("gsm8k", data, [reply for reply, _ in cases], tmp_path))
    assert [case for at, case in enumerate(cases) if (str(at) in failed) == is_right] == []


@pytest.mark.parametrize("form", ["plain", "chat"])
def test_references_score_100_and_empty_replies_0(form, shared_data, tmp_path):
    references = [row["answer"] for row in read_lines(shared_data / "gsm8k_test.jsonl")]
    data = shared_data / "gsm8k_test.parquet"
    result = score_replies("gsm8k", data, references, tmp_path, prompt_format=form)
    assert (result.score, result.n) == (1, 1319)
    assert score_replies("gsm8k", data, [""] * 1319, tmp_path, prompt_format=form).score == 0


def test_the_prompt_is_the_first_five_training_items_and_the_question(shared_data):
    data = BenchmarkData.load("gsm8k", {"gsm8k": shared_data})
    rows = read_lines(shared_data / "gsm8k_train.jsonl")[:5]
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows)
    item = data.items[0]
    assert data.benchmark.text(data.shots(5), item) == f"{shots}Question: {item.question}\nAnswer:"
