import pytest

from programs import ollama_server


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server
