"""Run a video pipeline of diffusers with its own transformer, then with ours."""

import torch
from torch.testing import assert_close

from mindspeed_mm.models import from_transformers


def assert_same_video(pipeline, **request):
    pipeline.set_progress_bar_config(disable=True)
    request |= {"num_inference_steps": 2, "output_type": "pt"}

    def generate():
        return pipeline(**request, generator=torch.Generator().manual_seed(0))[0]

    expected = generate()
    pipeline.transformer = from_transformers(pipeline.transformer)
    assert expected.std() > 0.01
    assert_close(generate(), expected, rtol=1e-4, atol=1e-4)


def served(model, *tensors):
    from tests.serving.helpers import infer, local_server  # device runners lack the extra

    with local_server(model) as server:
        reply = infer(server, "grpc", {f"input_{i}": x.numpy() for i, x in enumerate(tensors)})
    return torch.tensor(reply.as_numpy("output_0"))
