"""A look over the training data, for a person who wants to know what is in it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zenith.corpus.loading import Corpus
from zenith.corpus.samples import Samples
from zenith.corpus.streaming import Stream
from zenith.corpus.tally import Tally

_STREAMED_SAMPLES = 50_000


@dataclass(frozen=True)
class Survey:
    tally: Tally
    entries: NDArray[Any]  # a samples.ENTRY for each sample, before any is held out
    leaked: Samples  # the first few that also stand in eval_data or test_data
    leaked_count: int
    is_complete: bool  # False for a long stream, of which only the start is read


def survey(corpus: Corpus) -> Survey:
    if isinstance(corpus.train, Stream):
        return _survey_stream(corpus, corpus.train)
    prepared, leaked = corpus.prepared["train_data"], corpus.leaked(corpus.train)
    return Survey(prepared.tally, prepared.samples.entries, leaked, len(leaked), is_complete=True)


def _survey_stream(corpus: Corpus, stream: Stream) -> Survey:
    entries, first_leaked, leaked_count, is_complete = [], Samples.join([]), 0, True
    for block in stream.blocks():
        entries.append(block.entries)
        leaked = corpus.leaked(block)
        first_leaked, leaked_count = first_leaked or leaked, leaked_count + len(leaked)
        if sum(map(len, entries)) >= _STREAMED_SAMPLES:
            is_complete = False
            break
    return Survey(stream.tally, np.concatenate(entries), first_leaked, leaked_count, is_complete)
