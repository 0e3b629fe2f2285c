"""Fetch the torch_npu wheel and build cann.c for it, once, in the user's cache folder."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("cann.c")
# CANN's libraries that torch_npu links to or opens. Each is a link to ours.
_LIBRARIES = (
    *("acl_op_compiler", "acl_tdt_channel", "ascendcl", "ge_runner", "graph"),
    *("hccl", "hcomm", "msprofiler", "nnopbase", "opapi"),
)
# Where these are missing, torch_npu takes the path for an older CANN, which cann.c serves.
_LEFT_OUT = {
    "HcclCommInitClusterInfoConfig",
    "HcclCreateSubCommConfig",
    "aclopCompileAndExecuteV2",
    "aclrtGetPrimaryCtxState",
    "aclrtHostRegisterV2",
    "aclrtMallocHostWithCfg",
    "aclrtMemcpyAsyncWithCondition",
    "aclrtPointerGetAttributes",
    "aclsysGetCANNVersion",
}


class Unavailable(Exception):
    """The dry run cannot be made on this machine."""


@dataclass(frozen=True)
class Installation:
    wheel: Path  # for PYTHONPATH
    library: Path  # for LD_PRELOAD, and its folder for LD_LIBRARY_PATH


@functools.cache
def install():
    """Return the `Installation`, or the reason why there is none. Processes may race to call it."""
    try:
        _check_machine()
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        version = torch.__version__.partition("+")[0]
        folder = cache / "mindspeed-mm/dry-run" / f"{version}-{sysconfig.get_config_var('SOABI')}"
        wheel = _made_once(folder / "wheel", functools.partial(_fetch_wheel, version))
        digest = hashlib.sha256(_SOURCE.read_bytes() + Path(__file__).read_bytes()).hexdigest()
        built = _made_once(folder / f"cann-{digest[:12]}", functools.partial(_build, wheel))
    except (Unavailable, OSError) as reason:
        return f"No NPU dry run: {reason}"
    return Installation(wheel, built / "libcann.so")


def _check_machine():
    if sys.platform != "linux":
        raise Unavailable("torch_npu is built for Linux only.")
    if importlib.util.find_spec("torch_npu"):
        raise Unavailable("this environment has a torch_npu of its own, for a real NPU.")
    if torch.accelerator.current_accelerator() is not None:
        raise Unavailable(f"torch_npu needs a CPU build of torch, not {torch.__version__}.")
    if missing := [tool for tool in ("gcc", "nm") if not shutil.which(tool)]:
        raise Unavailable(f"it needs {' and '.join(missing)}.")


def _made_once(folder, make):
    """Have `make` fill `folder`, which appears whole or not at all."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                    (draft := Path(scratch, "draft")).mkdir()
                    make(draft)
                    draft.rename(folder)
    return folder


def _fetch_wheel(version, folder):
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
    options = ["--disable-pip-version-check", "--retries=1", "--target", folder]
    pip = subprocess.run(
        [*command, *options, f"torch_npu=={version}.*"], capture_output=True, text=True
    )
    if pip.returncode:
        last_line = pip.stderr.strip().rpartition("\n")[2]
        raise Unavailable(f"pip cannot fetch torch_npu {version}. {last_line}")


def _build(wheel, folder):
    written = set(re.findall(r"^\w[\w *]*?(\w+)\(", _SOURCE.read_text(), re.MULTILINE))
    names = sorted(_functions_named_by(wheel) - written - _LEFT_OUT)
    (folder / "generated.h").write_text("".join(f"{_macro(name)}({name})\n" for name in names))
    # -fexceptions: torch's errors pass through the CPU fallback.
    flags = ["-shared", "-fPIC", "-fexceptions", "-pthread", f"-I{folder}"]
    subprocess.run(["gcc", *flags, _SOURCE, "-ldl", "-o", folder / "libcann.so"], check=True)
    for name in _LIBRARIES:
        (folder / f"lib{name}.so").symlink_to("libcann.so")


def _functions_named_by(wheel):
    """CANN's functions that the wheel links to, or looks up by name when it runs."""
    names, own = set(), set()
    for binary in [*wheel.glob("torch_npu/lib/*.so"), *wheel.glob("torch_npu/_C*.so")]:
        # A linker stores a string as the tail of a longer one, so a name may start anywhere.
        strings = re.findall(rb"(?:acl|Hccl)[A-Za-z0-9]{3,80}(?=\0)", binary.read_bytes())
        names |= {name.decode().removesuffix("GetWorkspaceSize") for name in strings}
        linked = _symbols(binary, "--undefined-only")
        names |= {name for name in linked if re.match(r"acl|Hccl|Msprof|rt[A-Z]|_ZNK?2ge", name)}
        own |= _symbols(binary, "--defined-only")
    return names - own


def _symbols(binary, which):
    table = subprocess.run(["nm", "-D", which, binary], capture_output=True, text=True, check=True)
    return {line.split()[-1] for line in table.stdout.splitlines()}


def _macro(name):
    if re.match(r"aclnn[A-Z]", name):
        return "KERNEL"
    if name.startswith("aclrtSynchronize"):
        return "WAIT"
    return "CONSTRUCTOR" if name.startswith(("aclCreate", "aclopCreate")) else "NOTHING"
