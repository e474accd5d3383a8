import pytest
import torch
from transformers import AutoModelForCausalLM

from corpora import shared_tokenizer, write_jsonl
from zenith import AdvancedTokenizer, OpenThoughtsConfig, OpenThoughtsProcessor, get_32b_config


@pytest.mark.parametrize("streaming", [True, False])
def test_the_guides_preprocessing_example(tiny_llama, tmp_path, streaming):
    rows = [{"instruction": "Count.", "output": "7" * n, "thoughts": "Easy."} for n in (4, 2, 3, 1, 1)]
    tokenizer = AdvancedTokenizer.from_pretrained(tiny_llama)
    config = OpenThoughtsConfig(
        dataset_name=write_jsonl(tmp_path / "a.jsonl", rows),
        streaming=streaming,
        max_seq_length=32768,
        quality_filtering=True,
        curriculum_learning=True,
        tokenizer=tokenizer,
    )
    dataset = OpenThoughtsProcessor(config).load_dataset()
    targets = [tokenizer.decode([label for label in item["labels"] if label >= 0]) for item in dataset]
    assert targets == [f"<think>\nEasy.\n</think>\n\n{'7' * n}<|im_end|>" for n in (1, 2, 3, 4)]
    assert list(dataset) == list(dataset)


def test_a_tokenizer_in_a_folder_of_its_own(tmp_path):
    shared_tokenizer().save_pretrained(tmp_path)
    assert AdvancedTokenizer.from_pretrained(tmp_path).get_vocab() == shared_tokenizer().get_vocab()


def test_the_32b_config_has_the_models_parameters():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(get_32b_config())
    assert model.num_parameters() == 32_763_876_352
