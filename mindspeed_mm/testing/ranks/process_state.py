"""Reproduce the state of the caller's process on a rank. Internal."""

import ast
import importlib
import os
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mindspeed_mm.testing.pytest_internals import rewrite_asserts


@dataclass(frozen=True)
class StateChanges:
    """What has changed in the state of a process. Another host applies that to its own."""

    added_to_path: list[str]
    folder: Path | None
    environment: dict[str, str | None]  # None for a variable that was removed
    modules: dict[str, str | None]


@dataclass(frozen=True)
class ProcessState:
    """The caller's import path, folder and environment, and the modules that a call refers to."""

    path: list[str]
    folder: Path
    environment: dict[str, str]
    modules: dict[str, str | None]  # a name and, for a module that pytest loaded, its file

    @classmethod
    def here(cls, modules: Iterable[str] = ()) -> "ProcessState":
        files = {name: _pytest_file(name) for name in modules}
        return cls(list(sys.path), Path.cwd(), dict(os.environ), files)

    def changes_since(self, start: "ProcessState") -> StateChanges:
        names = self.environment.keys() | start.environment.keys()
        values = {name: self.environment.get(name) for name in names}
        return StateChanges(
            [entry for entry in self.path if entry not in start.path],
            None if self.folder == start.folder else self.folder,
            {name: value for name, value in values.items() if value != start.environment.get(name)},
            self.modules,
        )

    def with_changes(self, changes: StateChanges) -> "ProcessState":
        environment = {**self.environment, **changes.environment}
        return ProcessState(
            [*changes.added_to_path, *self.path],
            changes.folder or self.folder,
            {name: value for name, value in environment.items() if value is not None},
            {name: file and (_pytest_file(name) or file) for name, file in changes.modules.items()},
        )

    def enter(self) -> None:
        sys.path[:] = self.path
        os.chdir(self.folder)
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)

    def enter_and_import(self) -> None:
        self.enter()
        self.import_modules()

    def import_modules(self) -> None:
        for name, file in self.modules.items():
            if file is None:
                importlib.import_module(name)
                continue
            _provide_package(name.rpartition(".")[0])  # which may import the module itself
            if getattr(sys.modules.get(name), "__file__", None) != file:
                _import_test_module(name, file)


def _pytest_file(name: str) -> str | None:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is not None and type(spec.loader).__module__.startswith("_pytest."):
        return spec.origin
    return None


def _import_test_module(name: str, file: str) -> None:
    """Load a test module as pytest does: from its file, with asserts that show their values."""
    package = name.rpartition(".")[0]
    source = Path(file).read_bytes()
    tree = ast.parse(source, file)
    rewrite_asserts(tree, source, file)
    module = types.ModuleType(name)
    module.__file__, module.__package__ = file, package
    if Path(file).name == "__init__.py":
        module.__package__, module.__path__ = name, [str(Path(file).parent)]
    sys.modules[name] = module
    try:
        exec(compile(tree, file, "exec", dont_inherit=True), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise


def _provide_package(name: str) -> None:
    """Import a package, or make an empty one: pytest names modules after any folder they are in."""
    if not name or name in sys.modules:
        return
    _provide_package(name.rpartition(".")[0])
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = []
