"""`mindspeed-mm generate`: stream a model's answer to one prompt or conversation. Internal."""

import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from mindspeed_mm.checkpoint.json_files import read_json
from mindspeed_mm.inference import Completion, InferenceConfig, InferenceEngine, Video, read_image
from mindspeed_mm.inference.conversations import split_media, user_message
from mindspeed_mm.inference.videos import read_video
from mindspeed_mm.parallel import ParallelContext

from ._families import add_import_argument, import_families
from .layout import add_device_arguments, add_expert_argument, launch_layout, positive_int
from .loading import add_dtype_argument, build_engine, check_experts_fit, load_model


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    # With nargs="?", argparse would miss a prompt that comes after a flag.
    add("prompt", help="the user's message; optional with --messages").required = False
    add("--messages", type=Path, metavar="FILE", help="the conversation so far, as a JSON list")
    add("--image", action="append", default=[], metavar="FILE", help="repeat it for several")
    add("--video", action="append", default=[], metavar="FILE", help="repeat it for several")
    add(
        "--video-fps",
        type=float,
        default=Video.fps,
        metavar="R",
        help="frames a second; default: 2",
    )
    add("--tp", type=positive_int, default=1, metavar="N", help="ranks that share each weight")
    add_expert_argument(add)
    add("--draft", metavar="MODEL", help="a smaller model that drafts tokens, or 'lookup'")
    add("--draft-tokens", type=positive_int, metavar="N", help="the most tokens in one draft")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--keep-special-tokens", action="store_true", help="print them with the answer")
    add_dtype_argument(parser)
    add_import_argument(parser)
    add = parser.add_argument_group("sampling (default: the model's own settings)").add_argument
    add("--max-new-tokens", type=positive_int, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--repetition-penalty", type=float, metavar="R")
    add("--seed", type=int, metavar="N")
    add(
        "--stop", action="append", metavar="TEXT", help="end after this text; repeat it for several"
    )
    add_device_arguments(parser)
    parser.set_defaults(
        cp=1, dp=1, context_parallel_algo="ulysses_cp_algo", ulysses_degree_in_cp=None
    )


def run(args: Namespace) -> None:
    # Refuse what can be refused before the weights load.
    check_experts_fit(args, "--tp")
    args.video = [Video(path, args.video_fps) for path in args.video]
    if args.messages is not None:
        args.prompt, args.image, args.video = _conversation(args)
    elif args.prompt is None or not (args.prompt or args.image or args.video):
        raise ValueError("The prompt is empty. Give it at least one character, or --messages.")
    args.image = [read_image(path, index) for index, path in enumerate(args.image)]
    args.video = [read_video(video, index) for index, video in enumerate(args.video)]
    launch_layout(_generate, args, preload=["transformers"], sequence_parallel=False)


def _conversation(args: Namespace) -> tuple[list[dict[str, Any]], list[Any], list[Any]]:
    """Return the file's messages, with the prompt as the last, and all their images and videos."""
    if args.raw:
        raise ValueError("--messages needs the chat template. Leave out --raw.")
    try:
        messages = read_json(args.messages)
        if args.prompt is not None and isinstance(messages, list):
            messages.append(user_message(args.prompt, len(args.image), len(args.video)))
        return split_media(messages, args.image, args.video, folder=args.messages.parent)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{args.messages} is not a usable JSON conversation. {error}") from None


def _generate(parallel: ParallelContext, args: Namespace) -> None:
    import_families(args)
    model = load_model(args.model, args.dtype, parallel)
    # Packing the weights takes about as long as it saves on 300 tokens.
    config = InferenceConfig(max_batch_size=1, pack_weights=args.max_new_tokens > 512)
    media = {"images": args.image, "videos": args.video}
    engine, has_template = build_engine(model, args.model, config, args.draft, any(media.values()))
    chat = has_template and not args.raw
    settings = _settings(args)
    engine.submit(engine.prepare(args.prompt, **media, generation_config=settings, chat=chat))
    _stream(engine, show=parallel.tp_rank == 0)


def _settings(args: Namespace) -> dict[str, Any]:
    asked = any(
        value is not None for value in (args.temperature, args.top_k, args.top_p, args.seed)
    )
    return {
        "max_new_tokens": args.max_new_tokens,
        "do_sample": asked or None,
        "temperature": args.temperature,
        "top_k": args.top_k,
        "top_p": args.top_p,
        "repetition_penalty": args.repetition_penalty,
        "seed": args.seed,
        "stop_strings": args.stop,
        "num_draft_tokens": args.draft_tokens,
        "skip_special_tokens": False if args.keep_special_tokens else None,
    }


def _stream(engine: InferenceEngine, show: bool) -> None:
    start, first = time.perf_counter(), None
    while engine.has_unfinished():
        for update in engine.advance():
            elapsed = time.perf_counter() - start
            first = first or elapsed
            if show:
                print(update.text, end="\n" if update.result else "", flush=True)
            if show and update.result is not None:
                print(_summary(update.result, first, elapsed), file=sys.stderr)


def _summary(result: Completion, first: float, total: float) -> str:
    count = len(result.token_ids)
    parts = [
        f"{count} tokens in {total:.2f} s, {count / total:.1f} tokens/s",
        f"first after {first:.2f} s, for a prompt of {len(result.prompt_token_ids)} tokens",
        f"ended by {result.finish_reason}",
    ]
    if result.drafted_tokens:
        parts.append(f"{result.accepted_tokens} of {result.drafted_tokens} drafts accepted")
    return "; ".join(parts)
