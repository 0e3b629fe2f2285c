import pytest
import torch

from mindspeed_mm.backends import _fallback as fallback


@pytest.fixture(autouse=True)
def fused_only(monkeypatch):
    """Fail any test that reaches the quadratic path without saying so."""
    torch.manual_seed(0)
    monkeypatch.setattr(fallback, "_forbidden", True)
    monkeypatch.setattr(fallback, "_reported", set())


@pytest.fixture
def target(request):
    with request.param.active() as active:
        yield active
