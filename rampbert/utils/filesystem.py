"""Atomic writes, file locks and the cache directory."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rampbert.utils.errors import UserError

type PathLike = str | os.PathLike[str]


def get_cache_directory() -> Path:
    """$RAMPBERT_CACHE, or `rampbert` in the XDG cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rampbert"
    return Path(os.environ.get("RAMPBERT_CACHE") or default).expanduser()


def compute_json_hash(value: Any) -> str:
    """The first 16 hex digits of the SHA-256 of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, and raise UserError if the file is unreadable or contains anything else."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must contain a JSON object")
    return value


def write_json(path: Path, value: Any) -> None:
    """Write indented JSON atomically."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace the file atomically, so that no reader sees a partial write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _make_temporary_path(path)
    try:
        temporary_path.write_text(text, encoding="utf-8")
        _fsync_path(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_directory_empty(directory: Path) -> None:
    """Raise UserError unless `directory` is absent or empty."""
    if os.path.lexists(directory.resolve()) and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} already exists and is not an empty directory; choose another, or remove it")


@contextmanager
def create_temporary_directory(path: Path) -> Iterator[Path]:
    """Yield a new hidden directory beside `path`, and remove it on exit."""
    temporary_path = _make_temporary_path(path.resolve())
    temporary_path.mkdir(parents=True)
    try:
        yield temporary_path
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, which is renamed to `directory` on success and removed on failure."""
    check_directory_empty(directory)
    with create_temporary_directory(directory) as temporary_path:
        yield temporary_path
        for path in temporary_path.rglob("*"):
            if path.is_file():  # the umask's mode: safetensors creates its files as 0600
                path.chmod(temporary_path.stat().st_mode & 0o666)
            _fsync_path(path)
        _fsync_path(temporary_path)
        _fsync_path(temporary_path.replace(directory.resolve()).parent)


@contextmanager
def acquire_file_lock(lock_file: Path, error_message: str) -> Iterator[None]:
    """Hold a lock that the OS releases when the process exits. If it is held, raise UserError(error_message)."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(error_message) from None
    try:
        yield
    finally:
        lock.release()


def _fsync_path(path: Path) -> None:
    """Flush to disk, so that after a power failure a renamed path never has unwritten content."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
