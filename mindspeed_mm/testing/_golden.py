"""What the `golden` fixture returns."""

import fcntl
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ._compare import assert_no_complaints, named_tensors
from ._recording import Recording


@dataclass(frozen=True)
class Golden:
    """Compares outputs with recorded ones. It can be pickled, so ranks can call it too."""

    folder: Path
    test: str
    ledger: Path | None  # under --update-golden, a folder that notes what this run has recorded

    def __call__(
        self,
        output: object,
        name: str | None = None,
        *,
        reference: Callable[[], object] | None = None,
        sample: int | None = None,
        tolerance: float | None = None,
    ) -> None:
        """Fail unless `output` matches its recording, which only `--update-golden` writes.

        Args:
            output: a whole tensor, or tuples, lists and dicts of them.
            name: by default the test's, with its parameters. Tests of one file that give the
                same name share a recording, as one test in several layouts should.
            reference: computes what to record instead of `output`. Called only when recording.
            sample: record just this many elements of each tensor.
            tolerance: the allowed error, relative to an element's size plus its tensor's root
                mean square. By default one that suits the coarser of the two dtypes.
        """
        __tracebackhide__ = True
        if sample is not None and sample < 1:
            raise ValueError(f"sample must be at least 1, got {sample}.")
        outputs = _tensors_in(output)
        path = self.folder / f"{_file_name(name or self.test)}.safetensors"
        if self.ledger is not None:
            # The first rank or test to arrive records. All others are held to what it recorded.
            with (self.ledger / _digest(str(path))).open("a") as entry:
                fcntl.flock(entry, fcntl.LOCK_EX)
                if entry.seek(0, 2) == 0:
                    self._record(outputs, reference, sample).save(path)
                    entry.write("recorded")
        if not path.exists():
            raise AssertionError(f"{path} does not exist. Record it with `pytest --update-golden`.")
        recording = Recording.load(path)
        origin = ", ".join(f"{key}: {value}" for key, value in sorted(recording.origin.items()))
        heading = f"The output differs from {path} ({origin})."
        assert_no_complaints(heading, recording.differences(outputs, tolerance))

    def _record(
        self, outputs: dict[str, Tensor], reference: Callable[[], object] | None, sample: int | None
    ) -> Recording:
        if reference is None:
            return Recording.of(outputs, f"the output of {self.test}", sample)
        function = getattr(reference, "func", reference)  # see through functools.partial
        source = f"{getattr(function, '__name__', 'the reference')}() in {self.test}"
        return Recording.of(_tensors_in(reference()), source, sample)


def _tensors_in(output: object) -> dict[str, Tensor]:
    if tensors := named_tensors(output, "output"):
        return tensors
    raise ValueError(f"golden() compares tensors, and found none in this {type(output).__name__}.")


def _file_name(name: str) -> str:
    """Make a name safe for any file system, without letting two names collide."""
    safe = re.sub(r"[^\w.,=\[\]-]", "_", name)[:100]
    return name if safe == name else f"{safe}-{_digest(name)[:8]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
