"""What becomes of pytest's own fixtures when they are sent to the ranks."""

import contextlib
import os
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mindspeed_mm.testing.pytest_internals import (
    fixture_name,
    new_warnings_recorder,
    patches_of,
    was_missing,
)

_REMEDIES = {
    "caplog": "What ranks log goes to their stderr: use capsys in a test that calls run_ranks",
    "pytestconfig": "Read the options in a fixture of your own, and return plain values",
    "request": "Read what you need from it in a fixture of your own, and return plain values",
}
_CAPTURE_REMEDY = "Use it in a test that calls run_ranks, where it sees what the ranks print"

_teardowns = contextlib.ExitStack()


class FixtureError(TypeError):
    """A fixture cannot be sent to the ranks."""


def reduce_fixture(value: object, dumps: Callable[[object], bytes]) -> tuple | None:
    """Tell pickle how a rank makes its own copy of a fixture. Return None for other values."""
    name = fixture_name(value)
    if name is None:
        return None
    if name == "monkeypatch":
        return _new_monkeypatch, (_pickled_patches(value, dumps),)
    if name == "recwarn":
        return _new_recwarn, ()
    raise FixtureError(
        f"The fixture `{name}` belongs to pytest's process, and cannot be used on the ranks. "
        f"{_REMEDIES.get(name, _CAPTURE_REMEDY)}."
    )


def fixtures_torn_down() -> contextlib.AbstractContextManager:
    """On a rank, undo on leaving what the fixtures that were unpickled inside have done."""
    return _teardowns


def _new_recwarn() -> Any:
    recorder = _teardowns.enter_context(new_warnings_recorder())
    warnings.simplefilter("default")
    return recorder


def _new_monkeypatch(patches: list[bytes]) -> Any:
    import pytest

    monkeypatch = _teardowns.enter_context(pytest.MonkeyPatch.context())
    # All are unpickled first, since one may refer to what another replaces.
    for patch in [pickle.loads(each) for each in patches]:
        patch.apply(monkeypatch)
    return monkeypatch


@dataclass(frozen=True)
class _Patch:
    kind: str  # "attr" or "item"
    owner: Any
    key: Any
    value: tuple  # empty if the key was deleted

    def apply(self, monkeypatch: Any) -> None:
        if not self.value:
            getattr(monkeypatch, f"del{self.kind}")(self.owner, self.key, raising=False)
        elif self.kind == "attr":
            monkeypatch.setattr(self.owner, self.key, *self.value, raising=False)
        else:
            monkeypatch.setitem(self.owner, self.key, *self.value)


def _pickled_patches(monkeypatch: Any, dumps: Callable[[object], bytes]) -> list[bytes]:
    """Pickle what the caller has patched so far, in the things of which each rank has its own."""
    made = [
        (kind, owner, key, old)
        for kind, owner, key, old in patches_of(monkeypatch)
        # The ranks get the environment and the import path in any case.
        if owner is not os.environ and not (owner is sys and key == "path")
    ]
    patches = [
        _Patch(kind, shared, key, _value_of(kind, owner, key))
        for kind, owner, key, _ in made
        if (shared := _by_reference(owner)) is not None
    ]
    pickled, failed = [], []
    # Functions are pickled by name, so a wrapper that bears its original's would arrive as that.
    with _undone(monkeypatch, made):
        for patch in patches:
            try:
                pickled.append(dumps(patch))
            except Exception as error:
                failed.append(f"{patch.key!r} ({error})")
    if failed:
        warnings.warn(
            f"The ranks do not get monkeypatch's value for {', '.join(failed)}, which cannot be "
            "pickled. Make that patch in the code that runs on the ranks.",
            stacklevel=1,
        )
    return pickled


@contextlib.contextmanager
def _undone(monkeypatch: Any, made: list[tuple[str, Any, Any, Any]]) -> Iterator[None]:
    with monkeypatch.context() as reverse:
        for kind, owner, key, old in reversed(made):
            _Patch(kind, owner, key, () if was_missing(old) else (old,)).apply(reverse)
        yield


def _value_of(kind: str, owner: Any, key: Any) -> tuple:
    if kind == "item" or isinstance(owner, type):  # a class's own dict keeps `staticmethod`
        table = owner if kind == "item" else vars(owner)
        return (table[key],) if key in table else ()
    return (getattr(owner, key),) if hasattr(owner, key) else ()


def _by_reference(owner: object) -> object | None:
    """Return what unpickles as a rank's own `owner`: a module, a class or a module's global."""
    if isinstance(owner, type | types.ModuleType):
        return owner
    for module in list(sys.modules.values()):
        if isinstance(module, types.ModuleType) and module.__name__ != "__main__":
            for name, value in list(vars(module).items()):
                if value is owner:
                    return _Global(module, name)
    return None


@dataclass(frozen=True)
class _Global:
    module: types.ModuleType
    name: str

    def __reduce__(self) -> tuple:
        return getattr, (self.module, self.name)
