"""The pytest plugin. Installing the package registers it."""

import sys
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ._golden import Golden

__all__ = ["golden"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("mindspeed-mm").addoption(
        "--update-golden",
        action="store_true",
        help="record the outputs that the selected tests pass to the `golden` fixture",
    )


def pytest_collection_finish() -> None:
    # All imports are done and no test has run: the best moment to copy this process for the ranks.
    if pool := sys.modules.get(f"{__package__}._pool"):
        pool.shared_pool(clone_caller=True)


@pytest.fixture
def golden(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> "Golden":
    """Call `golden(output)` to compare with a recording in golden/ beside the test's file."""
    from ._golden import Golden

    ledger = None
    if request.config.getoption("--update-golden"):
        ledger = tmp_path_factory.getbasetemp() / "recorded-golden-outputs"
        ledger.mkdir(exist_ok=True)
    test = (
        request.node.name if request.cls is None else f"{request.cls.__name__}.{request.node.name}"
    )
    return Golden(request.path.parent / "golden" / request.path.stem, test, ledger)
