"""Pickle a call for the ranks, noting which modules they must import to unpickle it."""

import importlib
import io
import marshal
import pickle
import sys
import types
from typing import Any

import cloudpickle

from ._fixtures import reduce_fixture


def pack(value: object) -> tuple[bytes, list[str]]:
    """Pickle `value`, closures included, and list the modules that unpickling will import."""
    buffer = io.BytesIO()
    pickler = _ModuleListingPickler(buffer)
    pickler.dump(value)
    # Whatever lives in `__main__`, or in no module at all, is pickled by value.
    return buffer.getvalue(), sorted((pickler.modules & sys.modules.keys()) - {"__main__"})


class _ModuleListingPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            # cloudpickle would drop the file's name, and tracebacks their source lines.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, types.ModuleType):
            self._note(obj.__name__)
            if sys.modules.get(obj.__name__) is obj:  # `torch.backends` is of a class of its own
                return importlib.import_module, (obj.__name__,)
        elif isinstance(obj, type | types.FunctionType):
            self._note(obj.__module__)
        elif reduced := reduce_fixture(obj, self._dumps_separately):
            return reduced
        return super().reducer_override(obj)

    def _dumps_separately(self, value: object) -> bytes:
        packed, modules = pack(value)
        self.modules.update(modules)
        return packed

    def _note(self, name: str) -> None:
        if getattr(sys.modules.get(name), "__file__", None):
            self.modules.add(name)
