"""Turn a thread's stack, or an exception's, into the step that its user would name."""

from __future__ import annotations

import gc
import re
import sys
import traceback
from dataclasses import dataclass
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter
from pathlib import Path
from types import CodeType
from typing import Any

import torch.distributed as dist

_LIBRARIES = ("torch.", "torch_npu.", "mindspeed_mm.")
_PROGRAMS = ("mindspeed_mm.cli.", "mindspeed_mm.testing.")
_COMMUNICATION = (
    "torch.distributed.",
    "torch.autograd.",
    "torch.nn.parallel.",
    "mindspeed_mm.parallel.",
)
_PLUMBING = re.compile(r"<|wrap|(^|\.)(_\w*|inner|apply|call|decorate\w*)$")
_LOST_PEER = re.compile(
    "timed out waiting|(closed|reset) by peer|pair closure|broken pipe|wait timeout"
    "|remote process exited|operation timeout",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Place:
    text: str = ""  # such as "reduce_gradients (train.py:42)"
    communicating: bool = False  # whether a wait for other ranks could be the innermost call


@dataclass(frozen=True)
class _Call:
    module: str
    function: str  # with its class, from Python 3.11
    line: str

    @classmethod
    def of(cls, code: CodeType, names: dict[str, Any], line: int) -> _Call:
        return cls(
            f"{names.get('__name__')}.",
            getattr(code, "co_qualname", code.co_name),
            f"{Path(code.co_filename).name}:{line}",
        )

    @property
    def is_users(self) -> bool:
        return self.module.startswith(_PROGRAMS) or not self.module.startswith(_LIBRARIES)

    @property
    def name(self) -> str:
        if "." in self.function:
            return re.sub(r"^(ParallelContext|Tensor)\.", "", self.function)
        return f"{self.module.split('.')[1]}.{self.function}".lstrip(".")


def place_of_thread(thread: int) -> Place:
    """Read another thread's stack in one step, in which that thread cannot go on.

    Before Python 3.12, making a frame's object may start a garbage collection. That lets the other
    thread leave the frame, and the process crashes. So the collector is off during the walk. The
    walk runs no Python code, so that the other thread does not get to see that.
    """
    innermost = map(dict.get, starmap(sys._current_frames, [()]), [thread])
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))  # type: ignore[arg-type]
    walk = map(attrgetter("f_code", "f_globals", "f_lineno"), frames)
    may_collect = sys.version_info < (3, 12) and gc.isenabled()
    if may_collect:
        gc.disable()
    try:
        stack = list(walk)
    finally:
        if may_collect:
            gc.enable()
    return _place([_Call.of(*each) for each in reversed(stack)])


def place_of_error(error: BaseException, collective: str = "") -> Place:
    """Return where `error` was raised, seen from the outermost caller."""
    inner = list(traceback.walk_tb(error.__traceback__))
    caller = inner[0][0].f_back if inner else None
    outer = list(traceback.walk_stack(caller))[::-1] if caller else []
    calls = [_Call.of(frame.f_code, frame.f_globals, line) for frame, line in outer + inner]
    return Place(_place(calls, collective).text, communicating=True)


def lost_peer(error: BaseException) -> bool:
    """Say whether a collective raised this because another rank did not take part."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    from_library = isinstance(error, dist.DistError) or "gloo" in text or "pair closure" in text
    return from_library and _LOST_PEER.search(text) is not None


def _place(calls: list[_Call], collective: str = "") -> Place:
    calls = [call for call in calls if call.module.split(".")[0] not in sys.stdlib_module_names]
    if not calls:
        return Place()
    last_own = max((i for i, call in enumerate(calls) if call.is_users), default=0)
    own = calls[last_own]
    steps = [call.name for call in calls[last_own + 1 :] if not _PLUMBING.search(call.function)]
    step = steps[0] if steps else own.function.rpartition("<locals>.")[2]
    layers = [name for name in steps[1:] if name.endswith(".forward") and name[0] != "_"]
    details = "".join(f", {detail}" for detail in [*layers[-1:], collective] if detail)
    return Place(f"{step} ({own.line}{details})", calls[-1].module.startswith(_COMMUNICATION))
