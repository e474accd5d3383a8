from tiny import read_lines
from zenith.evaluation.contamination import find_items
from zenith.evaluation.data import BenchmarkData


def test_items_are_found_in_other_dress_and_the_training_split_raises_no_alarm(shared_data):
    items = BenchmarkData.load("gsm8k", {"gsm8k": shared_data}).items
    texts = [f"{row['question']}\n{row['answer']}" for row in read_lines(shared_data / "gsm8k_train.jsonl")]
    assert find_items({"gsm8k": items}, texts) == {"gsm8k": ()}
    leaks = [
        f"Solve this: {items[3].question.upper()} Show your work.",
        items[7].question.replace(" ", "\n  ").replace("?", ""),
        items[20].solution,
        "Sam " + items[41].question.partition(" ")[2],
        items[50].question[:50],
    ]
    assert find_items({"gsm8k": items}, [*texts[:100], *leaks]) == {"gsm8k": ("3", "7", "20", "41")}
