"""The rules of docs/contributing.md on how the source is arranged."""

import ast
import re

import pytest

from ci import import_contracts as contracts
from tests.processes import ROOT

INTERNAL = '"""A job. Internal."""\n'


def test_each_file_says_its_one_job_without_and():
    for module in contracts.modules_of(ROOT / "mindspeed_mm").values():
        summary = (ast.get_docstring(module.tree) or "").split("\n\n")[0]
        assert summary, f"{module.name} has no docstring."
        assert not re.search(r"\band\b", re.split(r"\.\s", summary)[0]), f"{module.name}: {summary}"


def faults(rule, folder, files):
    packages = dict.fromkeys(["__init__", "a/__init__", "b/__init__"], INTERNAL)
    for name, source in (packages | files).items():
        (file := folder / "top" / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    return list(rule(contracts.modules_of(folder / "top")))


@pytest.mark.parametrize(
    ("importer", "source", "is_refused"),
    [
        ("a/_user", "from ._secret import x", False),
        ("a/_user", "from .shared import _x", False),
        ("a/__init__", "from . import _secret", False),
        ("a/_user", "from top import __version__", False),
        ("b/_user", "from top.a.shared import x", False),
        ("b/_user", "from top.a._secret import x", True),
        ("b/_user", "from top.a import _secret", True),
        ("b/_user", "import top.a._secret", True),
        ("b/_user", "def f():\n    from ..a.shared import (\n        x,\n        _x,\n    )", True),
        ("a/inner/_user", "from .._secret import x", True),
        ("b/_user", "from torch._guards import x", True),
        ("b/torch_internals", "from torch._guards import x", False),
        ("b/torch_internals", "from top.a._secret import x", True),
    ],
)
def test_which_imports_are_private(tmp_path, importer, source, is_refused):
    files = {"a/_secret": "", "a/shared": INTERNAL, importer: source}
    assert len(faults(contracts.private_imports, tmp_path, files)) == is_refused


def test_a_module_must_say_which_kind_it_is(tmp_path):
    files = {"a/_private": "", "a/public": "__all__ = []", "a/shared": INTERNAL, "a/vague": ""}
    (fault,) = faults(contracts.unmarked_modules, tmp_path, files)
    assert fault.startswith("top.a.vague ")


def test_a_circle_counts_even_if_an_import_is_lazy(tmp_path):
    files = {"a/_one": "from ._two import x", "a/_two": ""}
    assert not faults(contracts.circles, tmp_path, files)
    files["a/_two"] = "def f():\n    from . import _one"
    (fault,) = faults(contracts.circles, tmp_path, files)
    assert "top.a._one" in fault and "top.a._two" in fault
