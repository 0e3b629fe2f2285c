"""Serve a pretrained ViT on two ranks. tritonclient sends it a photograph, then a load test.

    python examples/serve_vit.py [photo.jpg] [--tp 2] [--requests 16]

The server runs in the background of this script, on free ports of this machine. To keep one
running, use `mindspeed-mm serve google/vit-base-patch16-224 --tp 2`.
"""

import argparse
import secrets
import sys
from pathlib import Path

import numpy as np
import rich
import torch
import tritonclient.http

from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout, positive_int
from mindspeed_mm.inference import read_image
from mindspeed_mm.models import from_pretrained
from mindspeed_mm.serving import LoadReport, Server, load_test

MODEL = "google/vit-base-patch16-224"


def serve_and_ask(parallel, args):
    """What each rank runs. The first is also the client."""
    model = from_pretrained(MODEL)
    names = {"inputs": ["pixel_values"], "outputs": ["logits"]}
    token = secrets.token_hex()
    with Server(model, "vit", **names, http_port=0, grpc_port=0, token=token) as server:
        if parallel.tp_rank or parallel.cp_rank:
            return True
        print(f"HTTP at {server.http_address}, gRPC at {server.grpc_address}")
        logits = classify(server, token, args.pixels[:1])
        print(f"The photograph shows: {model.config.id2label[logits.argmax()]}\n")
        return load(server, token, args)


def classify(server, token, pixels):
    request = tritonclient.http.InferInput("pixel_values", list(pixels.shape), "FP32")
    request.set_data_from_numpy(pixels)
    with tritonclient.http.InferenceServerClient(server.http_address) as client:
        result = client.infer("vit", [request], headers={"authorization": f"Bearer {token}"})
    return result.as_numpy("logits")[0]


def load(server, token, args):
    inputs = [{"pixel_values": pixels[None]} for pixels in args.pixels]
    expected = [{"logits": logits[None]} for logits in args.logits]
    options = {"url": server.grpc_address, "token": token, "requests": args.requests, "warmup": 0}
    reports = [load_test("vit", inputs, expected, processes=n, **options) for n in (1, 4, 8)]
    print("Over gRPC, with each reply checked against transformers to 1e-4:")
    rich.print(LoadReport.table(reports))
    for report in reports:
        for problem in report.problems:
            print(problem, file=sys.stderr)
    return all(report.ok for report in reports)


def run_transformers(image):
    """Return the photograph in its four rotations, and transformers' logits for them."""
    import transformers  # here, since the ranks import this file and have no use for it

    transformers.logging.set_verbosity_error()
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL)
    upright = processor(image, input_data_format="channels_last").pixel_values[0]
    pixels = np.stack([np.rot90(np.asarray(upright), turns, (1, 2)) for turns in range(4)])
    model = transformers.ViTForImageClassification.from_pretrained(MODEL)
    with torch.no_grad():
        return pixels, model(torch.from_numpy(pixels)).logits.numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", type=Path, help="default: a cat from scikit-image")
    parser.add_argument("--requests", type=positive_int, default=16, help="in each of three runs")
    add_layout_arguments(parser, tp=2)
    args = parser.parse_args()
    if args.image is None:
        import skimage.data

        args.image = skimage.data.chelsea()  # photographed by Stefan van der Walt (CC0)
    args.pixels, args.logits = run_transformers(read_image(args.image))
    return 0 if launch_layout(serve_and_ask, args, sequence_parallel=False) else 1


if __name__ == "__main__":
    with one_line_errors("serve_vit"):
        sys.exit(main())
