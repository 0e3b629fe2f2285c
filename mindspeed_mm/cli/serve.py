"""`mindspeed-mm serve`: put a model behind the Triton / KServe v2 protocol. Internal."""

import re
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from mindspeed_mm.inference import InferenceConfig
from mindspeed_mm.models.llama import TextGenerator
from mindspeed_mm.parallel import ParallelContext
from mindspeed_mm.serving import Limits, serve
from mindspeed_mm.serving.listeners import FLUSH_SECONDS
from mindspeed_mm.serving.server import check_address
from mindspeed_mm.serving.token import VARIABLE, find_token

from ._families import add_import_argument, import_families
from .layout import add_layout_arguments, launch_layout, positive_int
from .loading import add_dtype_argument, build_engine, check_experts_fit, load_model

_FOR_GENERATORS = ("max_seq_len", "cache_bytes", "draft", "raw")
_EXIT_SECONDS = 5


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    count: dict[str, Any] = {"type": positive_int, "metavar": "N"}
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add("--name", help="what clients call the model (default: the last part of its name)")
    add("--architecture", metavar="CLASS", help="the class to build, such as SiglipVisionModel")
    add("--max-batch-size", **count, help="default: 8 rows, or the prompts that the cache holds")
    add_dtype_argument(parser)
    add_import_argument(parser)
    add = parser.add_argument_group("network").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, for this machine alone")
    add("--http-port", type=int, default=8000, metavar="P", help="default: 8000; 0 is a free one")
    add("--grpc-port", type=int, default=8001, metavar="P", help="default: 8001")
    add("--token-file", type=Path, metavar="FILE", help=f"a bearer token (default: ${VARIABLE})")
    add = parser.add_argument_group("tensor models").add_argument
    add("--input-names", nargs="+", metavar="NAME", help="default: input_0, input_1, ...")
    add("--output-names", nargs="+", metavar="NAME", help="default: output_0, output_1, ...")
    add("--batch-delay", type=float, metavar="SECONDS", help="how long a request waits for others")
    add = parser.add_argument_group("generators").add_argument
    add("--max-seq-len", **count, help="tokens of prompt plus answer (default: the model's)")
    add("--cache-bytes", **count, help="the size of each rank's KV cache and recurrent states")
    add("--draft", metavar="MODEL", help="a smaller model that drafts tokens, or 'lookup'")
    add("--raw", action="store_true", help="continue prompts, without the chat template")
    add = parser.add_argument_group("limits").add_argument
    for limit in fields(Limits):
        flag, meaning = f"--{limit.name.replace('_', '-')}", limit.metadata["help"]
        add(flag, **count, default=limit.default, help=f"{meaning} (default: %(default)s)")
    add_layout_arguments(parser, experts=True)


def run(args: Namespace) -> None:
    # Refuse what can be refused before the weights load.
    if args.name is None:
        args.name = re.sub(r"[^\w.-]", "_", Path(args.model).resolve().name, flags=re.ASCII)
    check_address(args.name, args.host, args.http_port, args.grpc_port)
    args.token = find_token(file=args.token_file)
    args.limits = Limits(**{limit.name: getattr(args, limit.name) for limit in fields(Limits)})
    if args.dp not in (None, 1):
        raise ValueError(f"--dp {args.dp} is not supported. Start a server for each replica.")
    check_experts_fit(args, "--tp x --cp")
    patience = args.max_drain_seconds + FLUSH_SECONDS + _EXIT_SECONDS
    # Sequence parallelism saves memory in training only.
    launch_layout(_serve, args, shutdown_timeout=patience, sequence_parallel=False)


def _serve(parallel: ParallelContext, args: Namespace) -> None:
    import_families(args)
    model: Any = load_model(args.model, args.dtype, parallel, architecture=args.architecture)
    options = {"max_batch_size": args.max_batch_size}
    if isinstance(model, TextGenerator):
        config = InferenceConfig(
            args.max_batch_size, max_seq_len=args.max_seq_len, cache_bytes=args.cache_bytes
        )
        model, has_template = build_engine(model, args.model, config, args.draft)
        options = {"chat": has_template and not args.raw}
    elif given := [f"--{name.replace('_', '-')}" for name in _FOR_GENERATORS if vars(args)[name]]:
        raise ValueError(f"{type(model).__name__} does not generate text. Leave out {given[0]}.")
    options |= {
        key: vars(args)[key] for key in ("host", "http_port", "grpc_port", "token", "limits")
    }
    options |= {"inputs": args.input_names, "outputs": args.output_names}
    serve(model, args.name, batch_delay=args.batch_delay, **options)
