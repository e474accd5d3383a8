import pytest
import torch


@pytest.fixture(autouse=True)
def two_threads():
    """`make test` gives each of its processes one, which would hide a race."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
