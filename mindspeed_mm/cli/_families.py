"""`--import`, which brings a family of the user's own into a command."""

import sys
from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path


def add_import_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers a family of your own; installed, or in the current folder",
    )


def import_families(args: Namespace) -> None:
    """Call this in each process that builds the model."""
    if args.imports:
        sys.path.append(str(Path.cwd()))
    for name in args.imports:
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise ValueError(
                f"--import {name}: no such module is installed, or lies in {Path.cwd()}. Give its "
                "name as in an import statement, without .py."
            ) from None
