"""Every use of pytest's private names, each with its reason. They hold from pytest 6.2 on.

Nothing here imports pytest before it is needed, since `run_ranks` works without it.

Internal.
"""

from __future__ import annotations

import ast
import io
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def add_flag_unless_taken(parser: Any, group: Any, flag: str, purpose: str) -> None:
    """Add a flag now, and take it back if a later plugin or conftest.py adds its own.

    pytest refuses to start with two options of one name, and has no call to remove one.
    """
    groups = list(getattr(parser, "_groups", []))
    groups += [parser._anonymous] if hasattr(parser, "_anonymous") else []
    dest = _dest(flag)

    def holding_flag(group: Any) -> list[Any]:
        return [option for option in group.options if dest in map(_dest, option.names())]

    if any(map(holding_flag, groups)):
        return
    group.addoption(flag, action="store_true", help=purpose)

    def take_back() -> None:
        for option in holding_flag(group):
            group.options.remove(option)
            if action := getattr(option, "_action", None):  # pytest 9 tells argparse at once
                action.container._handle_conflict_resolve(action, [(flag, action)])
            values = vars(parser._processopt.__self__.option)
            if not values[dest]:
                del values[dest]  # or it would stand in for the other option's default

    def watched(other: Any) -> Any:
        def addoption(*names: str, **attributes: Any) -> None:
            if dest in map(_dest, names):
                take_back()
            type(other).addoption(other, *names, **attributes)

        if other is not group:
            other.addoption = addoption
        return other

    getgroup = parser.getgroup
    parser.getgroup = lambda *args, **kwargs: watched(getgroup(*args, **kwargs))
    for other in groups:
        watched(other)


def _dest(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def rewrite_asserts(tree: ast.Module, source: bytes, file: str) -> None:
    """Make asserts show their values. pytest does that only in its own import hook."""
    from _pytest.assertion import rewrite

    rewrite.rewrite_asserts(tree, source, file)


def fixture_modules(item: Any) -> set[str]:
    """Name the modules that define a test's fixtures. A fixture's name may be anyone's."""
    found = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    return {overrides[-1].func.__module__ for overrides in found.values() if overrides}


def temporary_folders(config: Any) -> list[Path]:
    """List the folders of `tmp_path` and its kin. Asking pytest for their parent would make it."""
    parent = getattr(getattr(config, "_tmp_path_factory", None), "_basetemp", None)
    if parent is None or not parent.is_dir():
        return []
    return [path for path in parent.iterdir() if path.is_dir() and not path.is_symlink()]


def hold_terminal_output(config: Any) -> Callable[[], None]:
    """Keep back what pytest reports, until the returned function is called."""
    if not config.pluginmanager.has_plugin("terminalreporter"):
        return lambda: None
    writer, held = config.get_terminal_writer(), io.StringIO()
    terminal, writer._file = writer._file, held

    def release() -> None:
        if writer._file is held:
            writer._file = terminal
            terminal.write(held.getvalue())
            terminal.flush()

    return release


def drop_junit_file(config: Any) -> None:
    """`--junitxml` is read before collection, and its plugin cannot be unregistered twice."""
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "LogXML":
            plugin.logfile = os.devnull


def drop_log_handlers() -> None:
    """In a copy of pytest's process, its handlers would swallow what is logged."""
    root = logging.getLogger()
    root.handlers = [each for each in root.handlers if type(each).__module__ != "_pytest.logging"]


def patches_of(monkeypatch: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    """Yield "attr" or "item", the owner, the key and the old value of each patch, oldest first."""
    for kind, patches in (("attr", monkeypatch._setattr), ("item", monkeypatch._setitem)):
        for owner, key, old_value in patches:
            yield kind, owner, key, old_value


def was_missing(old_value: object) -> bool:
    """Tell whether this is how `monkeypatch` notes that there was no such key."""
    return type(old_value).__module__.startswith("_pytest.")


def new_warnings_recorder() -> Any:
    """Make what the `recwarn` fixture gives, which has no public constructor."""
    from _pytest.recwarn import WarningsRecorder

    return WarningsRecorder(_ispytest=True)


def fixture_name(value: object) -> str | None:
    """Name the built-in fixture that `value` came from, if it is tied to pytest's process."""
    names = {
        "MonkeyPatch": "monkeypatch",
        "WarningsRecorder": "recwarn",
        "LogCaptureFixture": "caplog",
        "SubRequest": "request",
        "TopRequest": "request",
        "FixtureRequest": "request",
        "Config": "pytestconfig",
    }
    kind = type(value)
    if str(kind.__module__).partition(".")[0] not in ("_pytest", "pytest"):
        return None
    if kind.__name__ == "CaptureFixture":
        return vars(value)["request"].fixturename
    return names.get(kind.__name__)
