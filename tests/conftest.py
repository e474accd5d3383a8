import pytest

from outside import SHARED, hub_model, require


@pytest.fixture(scope="session")
def shared_data():
    require((SHARED / "data").is_dir(), "the public data in ../shared/data is missing")
    return SHARED / "data"


@pytest.fixture(scope="session")
def smollm():
    return hub_model("HuggingFaceTB/SmolLM2-135M")


@pytest.fixture(scope="session")
def smollm_instruct():
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
