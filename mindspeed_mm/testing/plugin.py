"""The pytest plugin. Installing the package registers it."""

import sys


def pytest_collection_finish() -> None:
    # All imports are done and no test has run: the best moment to copy this process for the ranks.
    if pool := sys.modules.get(f"{__package__}._pool"):
        pool.shared_pool(clone_caller=True)
