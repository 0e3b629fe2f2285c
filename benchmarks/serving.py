"""Measure what the server costs, on loopback.

    python benchmarks/serving.py throughput [--rounds 3] [--protocol grpc] [--tp 1]
    python benchmarks/serving.py overhead [--requests 10000]

throughput: ViT-B behind 8 client processes, in turns with the same model called in process at a
batch of 8. The server has its default settings. The target is a ratio of at least 0.9.

overhead: the latency and the server's CPU time of a 64-byte request to a model that does next to
nothing, and the server's memory along the way. The target is growth of under 200 bytes a request.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from mindspeed_mm import backends
from mindspeed_mm.cli import one_line_errors
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout, positive_int
from mindspeed_mm.models import from_config
from mindspeed_mm.serving import Server, load_test

TARGET_RATIO, TARGET_GROWTH = 0.9, 200
CLIENTS = 8


def while_serving(parallel, model, drive, **options):
    """Serve on this thread, as the command does, while the first rank calls `drive(load)`."""
    server = Server(model, "m", http_port=0, grpc_port=0, **options)

    def load(protocol, *data, **settings):
        url = getattr(server, f"{protocol}_address")
        report = load_test("m", *data, url=url, protocol=protocol, max_seconds=600, **settings)
        if not report.ok or report.unsent:
            raise ValueError(f"The run is void: {report}")
        return report

    def drive_and_stop():
        try:
            return drive(load)
        finally:
            server.stop()

    with ThreadPoolExecutor(1) as pool:
        driver = None if parallel.tp_rank or parallel.cp_rank else pool.submit(drive_and_stop)
        server.run()
    return driver and driver.result()


def throughput(parallel, args):
    torch.manual_seed(0)
    model = from_config({"num_labels": 1000}, architecture="ViTForImageClassification").eval()
    images = torch.randn(CLIENTS, 3, 224, 224)

    def call():
        with torch.inference_mode():
            return model(images.to(parallel.device)).logits.cpu()

    inputs = [{"input_0": image[None].numpy()} for image in images]
    expected = [{"output_0": logits[None].numpy()} for logits in call()]
    count, ratios, batches = args.batches * CLIENTS, [], []

    def timed(pixels):
        start = time.perf_counter()
        logits = model(pixels.to(parallel.device)).logits.cpu()
        batches.append((len(pixels), time.perf_counter() - start))
        return logits

    def drive(load):
        batches.clear()
        return load(args.protocol, inputs, expected, processes=CLIENTS, requests=count, warmup=0)

    for _ in range(args.rounds):
        start = time.perf_counter()
        for _ in range(args.batches):
            call()
        local = count / (time.perf_counter() - start)
        if report := while_serving(parallel, timed, drive, inputs=[images], max_batch_size=CLIENTS):
            sizes, seconds = zip(*batches, strict=True)
            ratios.append(report.samples_per_second / local)
            print(
                f"in process {local:.2f} images/s, served {report.samples_per_second:.2f} "
                f"(p50 {report.p50_ms:.0f} ms): {ratios[-1]:.3f}x. The model ran for "
                f"{sum(seconds) / report.seconds:.1%} of that time, on batches of {sizes}"
            )
    if not ratios:
        return True
    ratio = statistics.median(ratios)
    print(f"On {backends.describe_device(parallel.device)}: {ratio:.3f}x, target {TARGET_RATIO}x")
    return ratio >= TARGET_RATIO


def overhead(parallel, args):
    def drive(load):
        process, growths = psutil.Process(), []
        for protocol in ("grpc", "http"):
            load(protocol, requests=500)
            memory, cpu = [process.memory_info().rss], time.process_time()
            for _ in range(2):
                report = load(protocol, requests=-(-args.requests // 2))
                memory.append(process.memory_info().rss)
            cpu_ms = 1000 * (time.process_time() - cpu) / args.requests
            growths.append((memory[-1] - memory[0]) / args.requests)
            print(
                f"{protocol}: p50 {report.p50_ms:.2f} ms, p99 {report.p99_ms:.2f} ms, "
                f"{cpu_ms:.2f} ms of the first rank's CPU; its memory in MiB over {args.requests} "
                f"requests: {', '.join(f'{each / 2**20:.1f}' for each in memory)}"
            )
        return max(growths) < TARGET_GROWTH

    return while_serving(parallel, torch.neg, drive, inputs=[torch.zeros(1, 16)]) is not False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("throughput", "overhead"))
    parser.add_argument("--rounds", type=positive_int, default=3)
    parser.add_argument("--batches", type=positive_int, default=6, help="in each turn")
    parser.add_argument("--protocol", choices=("grpc", "http"), default="grpc")
    parser.add_argument("--requests", type=positive_int, default=10_000)
    add_layout_arguments(parser)
    args = parser.parse_args()
    measure = throughput if args.what == "throughput" else overhead
    return 0 if launch_layout(measure, args, sequence_parallel=False) else 1


if __name__ == "__main__":
    with one_line_errors("serving"):
        sys.exit(main())
