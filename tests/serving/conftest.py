from concurrent.futures import ThreadPoolExecutor

import pytest

from mindspeed_mm.serving import Limits, TensorSpec
from tests.serving.helpers import Doubler, local_server

LIMITS = Limits(max_body_bytes=200_000, max_json_bytes=50_000, max_elements=1000, max_queue_size=12)


@pytest.fixture(scope="package", autouse=True)
def no_token_from_outside():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MINDSPEED_MM_TOKEN", raising=False)
        yield


@pytest.fixture(scope="package")
def doubler(no_token_from_outside):
    """A server in this process, with its module as `.model`."""
    model = Doubler()
    inputs = [TensorSpec("FP32", [-1])]
    with local_server(model, inputs=inputs, max_batch_size=6, limits=LIMITS) as server:
        server.model = model
        yield server


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as threads:
        yield threads
