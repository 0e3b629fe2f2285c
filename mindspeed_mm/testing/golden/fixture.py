"""The `golden` fixture. Importing this loads no torch. Internal."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from mindspeed_mm.testing.options import updates_golden

from .summary import SUMMARY_PLUGIN

if TYPE_CHECKING:
    from .checker import Golden


@pytest.fixture
def golden(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Golden:
    """A pytest fixture that compares results with recordings.

    `golden.module(build, inputs, ...)` checks a module, with its gradients, in any layout.
    `golden(output)` checks any tensors. The recordings of `test_x.py` are in `golden/test_x/`, in
    the folder of that file. Only `pytest --update-golden` writes them.
    """
    from .checker import Golden

    config, update_log = request.config, None
    if updates_golden(config):
        folder = tmp_path_factory.getbasetemp()
        # Under xdist, each worker's folder lies in that of the whole run.
        update_log = (
            folder.parent if hasattr(config, "workerinput") else folder
        ) / "golden-update-log"
        update_log.mkdir(exist_ok=True)
        if summary := config.pluginmanager.get_plugin(SUMMARY_PLUGIN):
            summary.update_log = update_log
    test = (
        request.node.name if request.cls is None else f"{request.cls.__name__}.{request.node.name}"
    )
    file = Path(getattr(request, "path", None) or request.fspath)  # type: ignore[attr-defined]
    patches = "monkeypatch" in request.fixturenames
    monkeypatch = request.getfixturevalue("monkeypatch") if patches else None
    return Golden(file.parent / "golden" / file.stem, test, update_log, monkeypatch)
