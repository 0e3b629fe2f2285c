"""MkDocs hooks that generate the pages of the site that are not files under docs/.

The package is parsed and never imported, so the build does not need to load torch.
"""

import ast
import posixpath
import re
from fnmatch import fnmatch
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).parents[2]
LINK_TO_PARENT = re.compile(r"(?<=\]\()\.\./[^)#\s]+")


def on_files(files, config):
    def add(path, content, inclusion=InclusionLevel.INCLUDED):
        files.append(File.generated(config, path, content=content, inclusion=inclusion))

    for path in {path for page in files.documentation_pages() for path in linked_sources(page)}:
        add(f"source/{path}.md", source_page(path), InclusionLevel.NOT_IN_NAV)

    index = files.get_file_from_path("reference.md")
    index.content_string += "\n| Module | Names |\n|---|---|\n"
    for module, file, tree, names in public_modules():
        add(f"reference/{module}.md", reference_page(module, file, tree, names))
        listed = ", ".join(f"`{name}`" for name in names)
        index.content_string += f"| [`{module}`](reference/{module}.md) | {listed} |\n"

    add("_site/pygments.css", HtmlFormatter().get_style_defs(".highlight"))
    config.nav = expand(config.nav, [page.src_uri for page in files.documentation_pages()])
    return files


def on_page_markdown(markdown, page, **_):
    """Point links that leave docs/ at the site's own copy of their target."""

    def redirect(link):
        path = source_path(page.file, link[0])
        folder = posixpath.dirname(page.file.src_uri)
        return link[0] if path is None else posixpath.relpath(f"source/{path}.md", folder or ".")

    return LINK_TO_PARENT.sub(redirect, markdown)


def expand(nav, pages):
    """Replace each pattern in the navigation with the pages that match it."""
    expanded = []
    for entry in nav:
        if isinstance(entry, dict):
            expanded += [
                {title: expand(below, pages) if isinstance(below, list) else below}
                for title, below in entry.items()
            ]
        elif "*" in entry:
            matches = (page for page in pages if fnmatch(page, entry))
            expanded += sorted(matches, key=lambda page: page.removesuffix(".md"))
        else:
            expanded.append(entry)
    return expanded


# The API reference


def public_modules():
    """Yield each module that has an `__all__` and no private part in its path."""
    for file in sorted(ROOT.glob("mindspeed_mm/**/*.py")):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if "._" in module or "__all__" not in (source := file.read_text(encoding="utf-8")):
            continue
        tree = ast.parse(source)
        for node in tree.body:
            match node:
                case ast.Assign([ast.Name("__all__")]) | ast.AnnAssign(ast.Name("__all__")):
                    if names := ast.literal_eval(node.value):
                        yield module, file, tree, names


def reference_page(module, file, tree, names):
    title = module.removeprefix("mindspeed_mm.")
    parts = [f"---\ntitle: {title}\n---", f"# `{module}`", ast.get_docstring(tree) or ""]
    submodules = exported_submodules(tree)
    for name in names:
        if name in submodules:  # its members are on its own page
            parts.append(f"::: {module}.{name}\n    options:\n      members: false")
        else:
            parts.append(f"::: {identifier(module, file, tree, name)}")
    return "\n\n".join(parts) + "\n"


def exported_submodules(tree):
    """Return the names that a package binds with `from . import name`."""
    imports = (node for node in tree.body if isinstance(node, ast.ImportFrom))
    return {each.name for node in imports if node.module is None for each in node.names}


def identifier(module, file, tree, name):
    """Return the path under which mkdocstrings finds an exported name.

    If a package has a submodule of the same name, mkdocstrings would document that submodule.
    """
    if file.stem == "__init__" and any(file.with_name(name + s).exists() for s in ("", ".py")):
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and name in (each.name for each in node.names):
                return f"{module}.{node.module}.{name}" if node.level else f"{node.module}.{name}"
    return f"{module}.{name}"


# Files of the repository that the manual links to, such as the examples


def linked_sources(page):
    return filter(None, (source_path(page, x) for x in LINK_TO_PARENT.findall(page.content_string)))


def source_path(page, link):
    """Return the repository path of a link's target, if that exists and is outside docs/."""
    path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page.src_uri), link))
    return path if not path.startswith(("docs/", "../")) and (ROOT / path).exists() else None


def source_page(path):
    target = ROOT / path
    parts = [f"# `{path}`"]
    for file in sorted(target.glob("*.py")) if target.is_dir() else [target]:
        if file != target:
            parts.append(f"## `{file.name}`")
        parts.append(f"````{file.suffix[1:]}\n{file.read_text(encoding='utf-8')}````")
    return "\n\n".join(parts) + "\n"
