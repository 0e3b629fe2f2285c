import dataclasses

import pytest


@pytest.fixture
def check(golden, tmp_path):
    """The fixture as a plain run gives it, on a folder of this test's own."""
    return dataclasses.replace(golden, folder=tmp_path, test="case", update_log=None)


@pytest.fixture
def update(check, tmp_path_factory):
    """Each call gives the fixture of another run with --update-golden."""
    return lambda: dataclasses.replace(check, update_log=tmp_path_factory.mktemp("log"))


@pytest.fixture
def record(update):
    return update()
