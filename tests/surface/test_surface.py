"""A program that was written against a release keeps working.

`releases/` holds the surface of each release: the names in every `__all__` with their members,
arguments and defaults, the command-line flags, and the server's routes. Additions pass. Attributes
that only `__init__` sets are not listed.

To record a release, check it out and run the following. Keep the older files as they are.

    PYTHONPATH=. python tests/surface/describe.py > tests/surface/releases/VERSION.txt
"""

from argparse import ArgumentParser
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.surface.compare import breaks, read
from tests.surface.describe import describe, describe_flags, surface


def test_nothing_released_is_removed_or_changed():
    releases, current = sorted(Path(__file__).parent.glob("releases/*.txt")), surface()
    assert releases
    found = [f"{file.stem}: {text}" for file in releases for text in breaks(read(file), current)]
    assert not found, "\n".join(found)


def is_broken(describe, old, new):
    return any(breaks(dict(describe("it", old)), dict(describe("it", new))))


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2, *, d=None, **more: 0, False),
        (lambda a: 0, lambda a=1: 0, False),
        (lambda *, a, b=1: 0, lambda b=1, *, a: 0, False),
        (lambda a, /, *rest, **more: 0, lambda a, *others, b=1, **options: 0, False),
        (lambda a, b=1: 0, lambda a: 0, True),
        (lambda a, b=1: 0, lambda a, c=1: 0, True),
        (lambda a, b=1: 0, lambda a, b=2: 0, True),
        (lambda a=None: 0, lambda a: 0, True),
        (lambda a, b: 0, lambda b, a: 0, True),
        (lambda a, b=1: 0, lambda a, c=2, b=1: 0, True),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, True),
        (lambda a: 0, lambda a, /: 0, True),
        (lambda a: 0, lambda a, *, b: 0, True),
        (lambda *rest: 0, lambda a=1, *rest: 0, True),
        (lambda *rest: 0, lambda: 0, True),
        (lambda **more: 0, lambda: 0, True),
        (lambda: 0, 3, True),
    ],
)
def test_which_signatures_break(old, new, broken):
    assert is_broken(describe, old, new) == broken


def exported(sizes=list, bases=(), **members):
    body = {"__module__": "mindspeed_mm", "__annotations__": {"sizes": list}}
    return dataclass(type("It", bases, body | {"sizes": field(default_factory=sizes)} | members))


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        (exported(), exported(run=lambda self: 0), False),
        (exported(_run=lambda self: 0), exported(), False),
        (exported(run=lambda self: 0), exported(bases=(exported(run=lambda self: 0),)), False),
        (exported(run=lambda self: 0), exported(), True),
        (exported(run=lambda self: 0), exported(run=lambda self, x: 0), True),
        (exported(run=lambda self: 0), exported(run=property(lambda self: 0)), True),
        (exported(size=property(lambda self: 0)), exported(), True),
        (exported(__len__=lambda self: 0), exported(), True),
        (exported(bases=(ValueError,)), exported(bases=(TypeError,)), True),
        (exported(), exported(sizes=lambda: [1]), True),
    ],
)
def test_which_classes_break(old, new, broken):
    assert is_broken(describe, old, new) == broken


def parser(*flags, **options):
    made = ArgumentParser()
    made.add_argument(*flags, **options)
    return made


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        (parser("--a", choices="xy"), parser("--a", "--b", choices="zyx"), False),
        (parser("--a", choices="xy", required=True), parser("--a"), False),
        (parser("--a", "--b"), parser("--a"), True),
        (parser("--a", default=1), parser("--a", default=2), True),
        (parser("--a"), parser("--a", default=2), True),
        (parser("--a", choices="xy"), parser("--a", choices="x"), True),
        (parser("--a"), parser("--a", choices="x"), True),
        (parser("--a"), parser("--a", nargs="+"), True),
        (parser("--a", action="append"), parser("--a"), True),
        (ArgumentParser(), parser("--a", required=True), True),
        (parser("a"), ArgumentParser(), True),
    ],
)
def test_which_flags_break(old, new, broken):
    assert is_broken(describe_flags, old, new) == broken
