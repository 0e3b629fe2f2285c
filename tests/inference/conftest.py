import pytest

from tests.inference.helpers import reference_tokens, tiny_model


@pytest.fixture(scope="package")
def model():
    return tiny_model()


@pytest.fixture(scope="package")
def expected(model):
    """transformers' first 32 greedy tokens for each of the prompts."""
    return reference_tokens(model, max_new_tokens=32)
