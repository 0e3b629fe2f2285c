"""The rules of docs/contributing.md that import-linter has no contract for."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from importlinter import Contract, ContractCheck, output

INTERNAL = "Internal."
# The modules that may import the private names of other libraries.
_MAY_REACH_INTO_OTHERS = ("torch_internals", "fsdp_internals", "pytest_internals")


class Module(NamedTuple):
    name: str
    package: str
    tree: ast.Module

    @property
    def is_public(self) -> bool:
        return any(isinstance(n, ast.Name) and n.id == "__all__" for n in ast.walk(self.tree))

    def imports(self) -> Iterator[tuple[int, str]]:
        """Yield the line and the full name of all that it imports, also lazily or for types."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from ((node.lineno, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), self.package)
                yield from ((node.lineno, f"{source}.{alias.name}") for alias in node.names)


def modules_of(root: Path) -> dict[str, Module]:
    modules = {}
    for file in sorted(root.rglob("*.py")):
        parts = file.relative_to(root.parent).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        modules[name] = Module(name, ".".join(parts[:-1]), ast.parse(file.read_bytes()))
    return modules


def _is_private(word: str) -> bool:
    return word.startswith("_") and not word.endswith("__")


def private_imports(modules: dict[str, Module]) -> Iterator[str]:
    """A private name belongs to the folder that holds it. So does all in a private folder."""
    for module in modules.values():
        may_reach = module.name.endswith(_MAY_REACH_INTO_OTHERS)
        for line, name in module.imports():
            words = name.split(".")
            first = next((i for i, word in enumerate(words) if _is_private(word)), None)
            if first is None or (may_reach and words[0] != module.name.partition(".")[0]):
                continue
            holder = modules.get(".".join(words[:first]))
            is_inside = f"{module.name}.".startswith(".".join(words[: first + 1]) + ".")
            if not is_inside and (holder is None or holder.package != module.package):
                yield f"{module.name}:{line} imports {name}, which is private to another package."


def unmarked_modules(modules: dict[str, Module]) -> Iterator[str]:
    for module in modules.values():
        is_private = any(word.startswith("_") for word in module.name.split("."))
        is_internal = (ast.get_docstring(module.tree) or "").endswith(INTERNAL)
        if is_private + is_internal + module.is_public != 1:
            yield (
                f"{module.name} must have exactly one of these: an __all__, an underscore in "
                f'front of its name, or a docstring that ends in "{INTERNAL}"'
            )


def circles(modules: dict[str, Module]) -> Iterator[str]:
    def module_of(name: str) -> str:
        return name if name in modules else name.rpartition(".")[0]

    graph = {m.name: {module_of(name) for _, name in m.imports()} for m in modules.values()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield f"These import each other in a circle: {' <- '.join(error.args[1])}."


class _SourceContract(Contract):
    """It reads the source, since import-linter's graph holds modules but no names."""

    rules: tuple[Any, ...]

    def check(self, graph: Any, verbose: bool) -> ContractCheck:
        (root,) = self.session_options["root_packages"]
        modules = modules_of(Path(root))
        faults = [fault for rule in self.rules for fault in rule(modules)]
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for fault in check.metadata["faults"]:
            output.print_error(fault, bold=False)


class PrivateNames(_SourceContract):
    rules = (private_imports, unmarked_modules)


class NoCircles(_SourceContract):
    rules = (circles,)
