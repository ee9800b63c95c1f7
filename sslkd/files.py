"""Where caches live, and how files and folders are written without loss."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock
import platformdirs

from sslkd.errors import UserError


def get_cache_directory(name: str) -> Path:
    """A private folder below `SSLKD_CACHE`, or below the user's cache folder."""
    root = Path(os.environ.get("SSLKD_CACHE") or platformdirs.user_cache_dir("sslkd"))
    (root / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    return root / name


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write to, which takes the place of `path` once it is whole."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file, whole or not at all, and any folders that it needs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """The same for text, in UTF-8."""
    write_bytes(path, text.encode())


def create_output_directory(folder: str | Path, mark: str) -> Path:
    """Leaves `mark` in a new or empty folder, and refuses any other that does not have it."""
    folder = Path(folder).expanduser().resolve()
    if folder.is_file() or (any(folder.glob("*")) and not (folder / mark).exists()):
        raise UserError(f"{folder} holds something that this command did not write. Use a new one.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / mark).touch()
    return folder


@contextlib.contextmanager
def lock_directory(folder: Path) -> Iterator[None]:
    """Holds `folder` until the block or the process ends, and refuses any other process."""
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is working in {folder}.") from None
    with lock:
        yield
