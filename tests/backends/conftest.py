import pytest
import torch

from mindspeed_mm.backends import _dispatch as dispatch


@pytest.fixture(autouse=True)
def fused_only(monkeypatch):
    """Fail any test that reaches the quadratic path without saying so."""
    torch.manual_seed(0)
    monkeypatch.setattr(dispatch, "_forbidden", True)
    monkeypatch.setattr(dispatch, "_reported", set())


@pytest.fixture
def target(request):
    with request.param.active() as active:
        yield active
