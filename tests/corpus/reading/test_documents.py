from hypothesis import given
from hypothesis import strategies as st

from corpora import SEEDED
from zenith.corpus.reading import documents
from zenith.corpus.reading.documents import SEPARATOR, split_passages


def test_documents_end_at_the_separator_and_know_their_line():
    found = list(split_passages([f"One.\nTwo.\n{SEPARATOR}\n\nThree.\n{SEPARATOR}\n \n"]))
    assert [(line, passage.text) for line, passage in found] == [(1, "One.\nTwo."), (5, "Three.")]


@SEEDED
@given(
    st.lists(st.sampled_from(["word", " ", "\n", "字", SEPARATOR, " and so on"]), max_size=120),
    st.integers(1, 50),
)
def test_passages_join_into_the_documents_wherever_the_chunks_end(monkeypatch, parts, size):
    monkeypatch.setattr(documents, "PASSAGE", 16)
    text = "".join(parts)
    passages = [
        passage for _, passage in split_passages(text[at : at + size] for at in range(0, len(text), size))
    ]
    joined = "".join("^" * passage.opens + passage.text + "$" * passage.closes for passage in passages)
    expected = [each.lstrip("\n").rstrip() for each in text.split(SEPARATOR) if each.strip()]
    assert joined == "".join(f"^{document}$" for document in expected)
