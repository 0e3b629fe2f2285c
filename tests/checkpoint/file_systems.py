"""Stand-ins for file systems, and a way to act between any two file operations."""

import errno
import os
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

_OPERATIONS = {
    Path: ("open", "touch", "stat", "iterdir", "mkdir", "rmdir", "unlink", "rename", "replace"),
    os: ("open", "mkdir", "rmdir", "unlink", "rename", "replace", "fsync", "preadv"),
}
CHANGES = ("write", "mkdir", "rmdir", "unlink", "rename", "fsync")


@contextmanager
def before_each_operation(root, hook):
    """Call `hook(operation, path or descriptor, *arguments)` for all that touches `root`."""
    inside = threading.local()

    def watched(name, function):
        def call(subject, *args, **options):
            outside = not isinstance(subject, int) and not Path(subject).is_relative_to(root)
            if outside or getattr(inside, "flag", False):
                return function(subject, *args, **options)
            inside.flag = True
            try:
                hook(_kind(name, args), subject, *args)
                return function(subject, *args, **options)
            finally:
                inside.flag = False

        return call

    with ExitStack() as stack:
        for owner, names in _OPERATIONS.items():
            for name in names:
                stack.enter_context(
                    mock.patch.object(owner, name, watched(name, getattr(owner, name)))
                )
        yield


def _kind(name, args):
    if name == "open":
        mode = args[0] if args else "r"
        writes = mode & os.O_WRONLY if isinstance(mode, int) else "r" not in mode
        return "write" if writes else "open"
    return {"touch": "write", "replace": "rename"}.get(name, name)


def _fail(code, path):
    raise OSError(code, os.strerror(code), str(path))


def nfs(operation, subject, *args):
    """Another host's deletion takes a file from those who have it open."""
    if operation == "preadv" and os.fstat(subject).st_nlink == 0:
        _fail(errno.ESTALE, subject)


def s3(*, delete=False, rename_files=False):
    """Mountpoint for Amazon S3, by its SEMANTICS.md and TROUBLESHOOTING.md.

    It overwrites nothing and deletes nothing unless it is told to. It renames files only in an S3
    Express bucket, and folders never.
    """

    def hook(operation, subject, *args):
        if operation == "rename":
            if not rename_files or Path(subject).is_dir():
                _fail(errno.ENOSYS, subject)
            if Path(args[0]).exists():
                _fail(errno.EEXIST, subject)
        if operation == "write" and Path(subject).exists():
            _fail(errno.EPERM, subject)
        if operation == "unlink" and not delete and Path(subject).exists():
            _fail(errno.EPERM, subject)

    return hook


def volume(root):
    """A mount point in a folder that is not ours, with a `lost+found` that only root may read."""

    def hook(operation, subject, *args):
        if isinstance(subject, int):
            return
        for path in map(Path, [subject, args[0]] if operation == "rename" else [subject]):
            if path == root and operation in ("rename", "rmdir"):
                _fail(errno.EBUSY, path)
            if operation in CHANGES and not path.is_relative_to(root):
                _fail(errno.EACCES, path)
            if path.is_relative_to(root / "lost+found") and operation != "stat":
                _fail(errno.EACCES, path)

    return hook
