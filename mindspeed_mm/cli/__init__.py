"""The `mindspeed-mm` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from mindspeed_mm import __version__

from ._broken_install import import_torch
from .errors import one_line_errors

__all__ = ["main", "one_line_errors"]

COMMANDS: dict[str, str] = {
    "doctor": "show versions, devices and kernels, and check that the ranks reach each other",
    "verify": "check a layout on these devices against one device and golden outputs",
    "plan": "predict the step time and memory of layouts, and print the flags of the best",
    "generate": "stream a language model's answer to a prompt, with or without images",
    "serve": "serve a model over HTTP and gRPC, with the Triton / KServe v2 protocol",
    "load-test": "load a v2 server from several processes, and check every reply",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a `mindspeed-mm` command line, and return its exit code.

    Args:
        argv: the words after the program's name. The default is `sys.argv[1:]`.
    """
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="mindspeed-mm",
        description="Transformer blocks that give one device's numbers in any parallel layout.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    with one_line_errors("mindspeed-mm"):
        for name, summary in COMMANDS.items():
            subparser = subparsers.add_parser(name, help=summary, description=summary)
            # Only the chosen command is imported: that takes seconds, and may need an extra.
            if name in argv[:1]:
                import_torch()
                command = importlib.import_module(f".{name.replace('-', '_')}", __name__)
                command.add_arguments(subparser)
        arguments = parser.parse_args(argv)
        return command.run(arguments) or 0
