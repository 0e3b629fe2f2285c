"""Test the manual: run the Python blocks of README.md and docs/, and build the site.

A page's blocks run in order as one script, in one process, in an empty folder. A comment on the
line above a block, such as `<!-- test: ranks=2 slow -->`, changes that:

    ranks=N   on N ranks, as under torchrun
    pytest    as a test file: once to record its golden outputs, and again to compare with them
    slow      only in `make test-slow`
    alone     as a script of its own; otherwise blocks with the same comment are joined
    skip      not at all: the block is a signature, or a fragment that cannot run

A block that shows a value, by `print` or in a comment, must also assert it.
"""

import ast
import importlib
import inspect
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch.distributed as dist

from mindspeed_mm.testing import preload, run_ranks

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(
    r"^(?:<!-- test: (?P<words>[^\n]*?) -->\n\n?)?```python\n(?P<code>.*?)^```", re.M | re.S
)
WORD = re.compile(r"ranks=\d+|pytest|slow|alone|skip")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A call of print, or a comment such as `# 12`, `# (2, 3)`, `# "cat"` or `# => anything`.
SHOWN_VALUE = re.compile(
    r"""\bprint\(|\#\s(?:[-=]>|tensor\(|torch\.Size|["']|(?:[-\d.,()\[\]\ ]+|True|False)$)""", re.M
)


@dataclass
class Script:
    page: Path
    words: frozenset
    source: str = ""  # padded, so that a traceback shows the page's own lines

    @property
    def ranks(self):
        return next((int(word[6:]) for word in self.words if word.startswith("ranks=")), None)


def scripts_of(page):
    text = page.read_text(encoding="utf-8")
    scripts = {}
    for block in BLOCK.finditer(text):
        words = frozenset((block["words"] or "").split())
        line = text.count("\n", 0, block.start("code"))
        assert all(map(WORD.fullmatch, words)), f"{page}:{line}: unknown word in {set(words)}"
        if "skip" not in words:
            script = scripts.setdefault(line if "alone" in words else words, Script(page, words))
            script.source += "\n" * (line - script.source.count("\n")) + block["code"]
    return list(scripts.values())


def all_scripts():
    for page in PAGES:
        for script in scripts_of(page):
            marks = [pytest.mark.slow] if "slow" in script.words else []
            yield pytest.param(script, id="-".join([page.stem, *sorted(script.words)]), marks=marks)


def imports_of(source):
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def execute(script):
    if script.ranks is None:
        dist.destroy_process_group()
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    exec(compile(script.source, str(script.page), "exec"), {"__name__": "__main__"})


def run_pytest(script, folder):
    file = folder / f"test_{folder.name}.py"
    file.write_text(script.source, encoding="utf-8")
    command = [str(file), "-q", "-s", "-p", "mindspeed_mm.testing.plugin", "-p", "no:cacheprovider"]
    if "golden" in script.source:
        assert pytest.main([*command, "--update-golden"]) == pytest.ExitCode.OK
    assert pytest.main(command) == pytest.ExitCode.OK


@pytest.mark.parametrize("script", list(all_scripts()))
def test_page_runs(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    if "pytest" in script.words:
        run_pytest(script, tmp_path)
        return
    for module in imports_of(script.source):
        __import__(module)  # one that is missing must fail this test alone, not all later ones
        preload(module)
    run_ranks(execute, script, world_size=script.ranks or 1, timeout=600)


def test_blocks_are_joined_by_their_comment(tmp_path):
    page = tmp_path / "page.md"
    comments = ["", "<!-- test: ranks=2 -->\n", "<!-- test: skip -->\n", ""]
    page.write_text("".join(f"{c}```python\nx = {i}\n```\n" for i, c in enumerate(comments)))
    plain, on_ranks = scripts_of(page)
    assert (plain.source.split(), plain.ranks) == (["x", "=", "0", "x", "=", "3"], None)
    assert (on_ranks.source, on_ranks.ranks) == ("\n" * 5 + "x = 1\n", 2)


def shows_unchecked_value(code):
    return bool(SHOWN_VALUE.search(code)) and "assert" not in code


def test_a_block_that_shows_a_value_asserts_it():
    assert all(map(shows_unchecked_value, ["print(x)", "x.shape  # (2, 3)", 'x  # "cat"']))
    assert not any(map(shows_unchecked_value, ["x  # [s, b, d]", "x  # 4 ranks share it"]))
    unchecked = [
        f"{page.name}:\n{block['code']}"
        for page in PAGES
        for block in BLOCK.finditer(page.read_text(encoding="utf-8"))
        if shows_unchecked_value(block["code"])
    ]
    assert not unchecked, "\n".join(unchecked)


# The site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The built site. mkdocs.yml is strict, so a broken link, anchor or docstring fails here."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert build.returncode == 0, build.stdout + build.stderr
    return folder


def public_modules():
    for file in ROOT.glob("mindspeed_mm/**/*.py"):
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if "._" not in name and "__all__" in file.read_text(encoding="utf-8"):
            module = importlib.import_module(name)
            if getattr(module, "__all__", None):
                yield module


def test_the_site_has_an_entry_for_every_public_name(site):
    entry = re.compile(r'class="doc doc-object doc-(\w+)">\s*<h2 id="[\w.]+\.(\w+)"')
    for module in public_modules():
        page = (site / "reference" / f"{module.__name__}.html").read_text(encoding="utf-8")
        kinds = {name: kind for kind, name in entry.findall(page)}
        assert set(kinds) == set(module.__all__), module.__name__
        for name, kind in kinds.items():  # and not one for a submodule of the same name
            assert kind != "module" or inspect.ismodule(getattr(module, name)), name


@pytest.mark.parametrize(
    ("page", "member"),
    [
        ("golden-fixture", "Golden.module"),
        ("mindspeed_mm.models", "PretrainedModel.dtype"),
        ("mindspeed_mm.models.llama", "Qwen3ForCausalLM.forward"),
    ],
)
def test_the_site_shows_the_members_of_classes_that_are_not_exported(site, page, member):
    assert f'.{member}"' in (site / "reference" / f"{page}.html").read_text(encoding="utf-8")


def test_the_site_needs_no_network(site):
    remote = re.compile(r"""<(?:script|link|img)\b[^>]*(?:src|href)=["'](?:https?:)?//""")
    assert not [page for page in site.rglob("*.html") if remote.search(page.read_text("utf-8"))]


def test_the_readme_has_no_broken_link():
    links = re.findall(r"\]\(([\w./-]+)[#)]", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert links and not [link for link in links if not (ROOT / link).exists()]
