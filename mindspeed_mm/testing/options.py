"""The options of the pytest plugin.

`--update-golden` gives way to an option of that name in the user's project.

Internal.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from .pytest_internals import add_flag_unless_taken

if TYPE_CHECKING:
    import pytest

SETTING = "mindspeed_mm_torchrun"  # in pytest's ini file
_FLAG = "--update-golden"
_OWN_FLAG = "--mindspeed-mm-update-golden"


def add_golden_options(parser: pytest.Parser, config: pytest.Config) -> None:
    group = parser.getgroup("mindspeed-mm")
    group.addoption(
        _OWN_FLAG, action="store_true", help=f"{_FLAG}, for projects that have one of their own"
    )
    purpose = "record the outputs that the selected tests pass to the `golden` fixture"
    # pytest reads its arguments once before any conftest.py, and ours would refuse a value there.
    words = *config.invocation_params.args, *os.environ.get("PYTEST_ADDOPTS", "").split()
    if not any(str(word).startswith(f"{_FLAG}=") for word in words):
        add_flag_unless_taken(parser, group, _FLAG, purpose)


def updates_golden(config: pytest.Config) -> bool:
    # A project's own option may take a value, and "no" must not overwrite the recordings.
    return config.getoption(_OWN_FLAG) or config.getoption(_FLAG, False) is True
