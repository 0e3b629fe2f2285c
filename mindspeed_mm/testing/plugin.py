"""The pytest plugin. Installing the package registers it."""

from __future__ import annotations

import sys
from typing import Any

import pytest

from .golden.fixture import golden
from .golden.summary import GoldenSummary
from .options import add_golden_options

__all__ = ["golden"]

pytest_plugins = [f"{__package__}.torchrun.plugin"]


def pytest_addoption(parser: pytest.Parser, pluginmanager: Any) -> None:
    add_golden_options(parser, pluginmanager.get_plugin("pytestconfig"))


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(GoldenSummary())


@pytest.hookimpl(trylast=True)  # after torchrun's ranks have become the pool, if they do
def pytest_collection_finish() -> None:
    # All imports are done and no test has run: the best moment to copy this process for the ranks.
    if pool := sys.modules.get(f"{__package__}.ranks.pool"):
        pool.shared_pool(clone_caller=True)
