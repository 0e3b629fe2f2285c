"""Import in the fork server what every rank of a job would otherwise import by itself."""

import contextlib
import importlib
import inspect
import sys


def imports_of(function: object) -> list[str]:
    """Name the modules that the function's module or script took its names from."""
    values = getattr(function, "__globals__", {}).values()
    definitions = [value for value in values if inspect.isclass(value) or inspect.isroutine(value)]
    names = {value.__name__ for value in values if inspect.ismodule(value)}
    names |= {getattr(value, "__module__", "") for value in definitions}
    return sorted((names & sys.modules.keys()) - {"__main__"})


def import_modules(path: list[str], names: list[str]) -> None:
    sys.path[:] = path
    for name in names:
        with contextlib.suppress(ImportError):  # a rank that needs it reports that
            importlib.import_module(name)
    sys.stdout.flush()  # or each rank would print it again
