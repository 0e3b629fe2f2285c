import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """The written-out recurrence is thousands of tiny operators, whose threads only wait."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
