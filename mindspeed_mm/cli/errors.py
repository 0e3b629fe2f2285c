"""Show a user's mistake as one line instead of a traceback. Internal."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from mindspeed_mm.launching.failure import RankError

_MISTAKES = (ValueError, OSError, NotImplementedError, ImportError, RankError)

_EXTRAS = {
    "hub": ("huggingface_hub", "PIL", "transformers"),
    "serve": ("grpc", "starlette", "tritonclient", "uvicorn"),
    "plot": ("matplotlib",),
    "train": ("accelerate", "av", "datasets", "diffusers"),
    "demo": ("skimage", "sklearn"),
    "npu": ("torch_npu",),
}


@contextlib.contextmanager
def one_line_errors(program: str) -> Iterator[None]:
    """A context manager that turns a user's mistake into one line on stderr and the exit code 1.

    That covers `ValueError`, `OSError`, `NotImplementedError`, `ImportError` and `RankError`. With
    MINDSPEED_MM_TRACEBACK=1 in the environment they are raised as usual. Ctrl-C exits with 130.

    Args:
        program: the name that starts the line, as in `program: error: ...`.
    """
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except _MISTAKES as error:
        if os.environ.get("MINDSPEED_MM_TRACEBACK") == "1":
            raise
        print(f"{program}: error: {_describe(error)}", file=sys.stderr)
        raise SystemExit(1) from None


def _describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        for extra, packages in _EXTRAS.items():
            if package in packages:
                return (
                    f"{package} is not installed. It comes with the {extra!r} extra: "
                    f'run `pip install ".[{extra}]"` in a clone of mindspeed-mm.'
                )
    return str(error) or type(error).__name__
