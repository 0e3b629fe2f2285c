"""The manual's list of MindSpeed-MM's names agrees with the package."""

import importlib
import re
from collections import Counter
from pathlib import Path

import pytest

COMMON = "mindspeed_mm.models.common"
PAGE = (Path(__file__).parents[2] / "docs" / "mindspeed-mm-names.md").read_text()
# Replaced names that import all the same. The page warns of them.
OTHER_CLASSES = {
    "embeddings.rope.PositionGetter3D",
    "embeddings.rope.RoPE3D",
    "normalize.LayerNorm",
}


def rows(heading):
    """Return each row of a section's tables, as the code spans in each of its cells."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    assert lines, f"The section {heading!r} has no table."
    return [[re.findall("`([^`]+)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def listed(heading):
    """Return the paths of a section's names. A row without names stands for its whole modules."""
    return [
        f"{module}.{name}" if name else module
        for modules, names, *_ in rows(heading)
        for module in modules
        for name in names or [None]
    ]


def locate(path):
    if not path.startswith(("mindspeed_mm.", "torch.")):
        path = f"{COMMON}.{path}"
    return path.rsplit(".", 1)


def is_module(name):
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and lacks a dependency
        return False
    return True


def imports(path):
    module, name = locate(path)
    if not is_module(module):
        return False
    return hasattr(importlib.import_module(module), name) or is_module(f"{module}.{name}")


def is_public(path):
    module, name = locate(path)
    if not imports(path):
        return False
    return path.startswith("torch.") or name in importlib.import_module(module).__all__


def test_offered_names_are_public():
    assert [path for path in listed("Offered") if not is_public(path)] == []


def test_replacements_are_public():
    for _, names, replacements, _ in rows("Replaced"):
        assert replacements, f"{names} have no replacement."
        assert [path for path in replacements if not is_public(path)] == []


@pytest.mark.parametrize(
    ("heading", "expected"), [("Replaced", OTHER_CLASSES), ("Left out", set())]
)
def test_other_names_do_not_import(heading, expected):
    assert {path for path in listed(heading) if imports(path)} == expected


def test_each_name_is_listed_once():
    counts = Counter(listed("Offered") + listed("Replaced") + listed("Left out"))
    assert [path for path, count in counts.items() if count > 1] == []
