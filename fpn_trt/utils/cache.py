"""The disk cache of traced graphs, engines and compiled kernels: built once, checksummed, and private to its user."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

import fpn_trt
from fpn_trt.errors import EngineError, InputError
from fpn_trt.utils.filesystem import list_partial_files, open_atomic

log = logging.getLogger(__name__)
DEFAULT_LIMIT_MB = 8192
_PACKAGE_DIRECTORY = Path(fpn_trt.__file__).parent
_RECORDERS: list[set[Path]] = []  # One for each active `record_entries` block.


def get_directory() -> Path:
    """Return the cache directory: `FPN_TRT_CACHE`, or else `fpn-trt` in the user's cache directory."""
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FPN_TRT_CACHE") or user_cache_directory / "fpn-trt")


def get_size_limit() -> int:
    """Return the cache's size limit in bytes, from `FPN_TRT_CACHE_MB`."""
    value = os.environ.get("FPN_TRT_CACHE_MB", str(DEFAULT_LIMIT_MB))
    if not value.isdecimal():
        raise InputError(f"FPN_TRT_CACHE_MB is {value!r}; expected a non-negative integer, in megabytes.")
    return int(value) << 20


def make_key(prefix: str, *key_fields: object) -> str:
    """Return an entry name that starts with `prefix`. `key_fields` are all the values that the entry depends on."""
    digest = hashlib.sha256(repr((_hash_sources(_PACKAGE_DIRECTORY), key_fields)).encode())
    return f"{prefix}-{digest.hexdigest()[:32]}"


@cache
def _hash_sources(directory: Path) -> str:
    """Hash the Python files under `directory`, so that a code change invalidates entries whatever the version is."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))).hexdigest()


def run_once(name: str, check: Callable[[], object]) -> None:
    """Call `check`, unless the entry `name` records that it has returned without an exception before."""
    get_or_create(name, lambda: (check(), b"passed")[1])


def get_or_create(name: str, build: Callable[[], bytes]) -> bytes:
    """Return the entry `name`, and store the result of `build` on a miss.

    Of several processes that miss, one builds while the others wait. If it dies, the next one builds.
    """
    if (data := read_entry(name)) is not None:
        return data
    with _lock_entry(name):
        if (data := read_entry(name)) is None:
            with suppress(OSError):  # The directory may be read-only.
                for partial_path in list_partial_files(_get_entry_path(name)):
                    partial_path.unlink(missing_ok=True)
            write_entry(name, data := build())
    return data


def read_entry(name: str) -> bytes | None:
    """Return the entry `name` and mark it as recently used. Return None if it is missing or fails its checksum."""
    _ensure_private_directory()
    path = _get_entry_path(name)
    try:
        with path.open("rb") as file:
            _require_private(path, os.fstat(file.fileno()))
            checksum, data = file.read(32), file.read()
    except OSError as error:
        if isinstance(error, PermissionError):
            _warn_unreadable(path.parent)
        return None
    if checksum != _compute_checksum(name, data):
        log.warning("%s fails its checksum, and will be rebuilt.", path)
        return None
    with suppress(OSError):
        os.utime(path)
    _record_entry(path)
    return data


def write_entry(name: str, data: bytes) -> None:
    """Store `data` as the entry `name`, and evict the least recently used entries. A failed write is only logged."""
    _ensure_private_directory()
    _record_entry(entry_path := _get_entry_path(name))
    try:
        with open_atomic(entry_path) as file:
            Path(file.name).chmod(0o600)
            file.write(_compute_checksum(name, data))
            file.write(data)
    except InputError as error:
        log.warning("Not cached, so the next start will be slow too: %s", error)
        if not is_writable():
            return
    remaining_bytes = get_size_limit()
    for path, stat in list_entries():
        remaining_bytes -= stat.st_size
        if remaining_bytes < 0 and path.stem != name:
            with suppress(OSError):
                path.unlink()


def list_entries() -> list[tuple[Path, os.stat_result]]:
    """Return each entry's path and `stat` result, the most recently used first."""
    stats = []
    for path in get_directory().glob("*.entry"):
        with suppress(FileNotFoundError):
            stats.append((path, path.stat()))
    return sorted(stats, key=lambda entry: -entry[1].st_mtime_ns)


def clear() -> None:
    """Delete every entry, and the partial files of interrupted writes."""
    for path in [*get_directory().glob("*.entry"), *get_directory().glob(".*.partial")]:
        path.unlink(missing_ok=True)


def is_writable() -> bool:
    """Return whether this process can store entries."""
    return os.access(_ensure_private_directory(), os.W_OK | os.X_OK)


@contextmanager
def record_entries() -> Iterator[set[Path]]:
    """Yield a set that receives the path of each entry that this process reads or tries to write inside the block."""
    _RECORDERS.append(paths := set[Path]())
    try:
        yield paths
    finally:
        _RECORDERS[:] = [other for other in _RECORDERS if other is not paths]


def share_entries(paths: Iterable[Path], mode: int) -> None:
    """Give the entries at `paths`, and their directory, the read permissions of `mode`. No one else can write them."""
    read_bits, directory = mode & 0o044, get_directory()
    for path, bits in [(directory, read_bits | read_bits >> 2), *((path, read_bits) for path in paths)]:
        if bits & ~(current_mode := path.stat().st_mode):
            path.chmod(current_mode & 0o7777 | bits)


def _record_entry(path: Path) -> None:
    for paths in _RECORDERS:
        paths.add(path)


def _get_entry_path(name: str) -> Path:
    return get_directory() / f"{name}.entry"


@cache
def _warn_unreadable(directory: Path) -> None:
    log.warning("This user cannot read the cache in %s, so this start is slow. Run `chmod -R a+rX` on it.", directory)


def _compute_checksum(name: str, data: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(data)
    return digest.digest()


def _ensure_private_directory() -> Path:
    directory = get_directory()
    with suppress(OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        _require_private(directory, directory.stat())
    return directory


def _require_private(path: Path, stat: os.stat_result) -> None:
    """Raise an `EngineError` if another user can write to `path`. A read-only mount may have any owner."""
    if os.name != "posix":
        return
    has_trusted_owner = stat.st_uid in (0, os.geteuid()) or os.statvfs(path).f_flag & os.ST_RDONLY
    if not has_trusted_owner or stat.st_mode & 0o022:
        raise EngineError(
            f"other users can write to {path}, and an engine is executable code. "
            "Run `chmod go-w` on it if you own it, or set FPN_TRT_CACHE to a directory that you own."
        )


@contextmanager
def _lock_entry(name: str) -> Iterator[None]:
    lock = FileLock(get_directory() / f"{name}.lock", mode=0o600)
    with ExitStack() as stack:
        with suppress(OSError):  # In a read-only directory, each process builds its own copy.
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                log.warning("Waiting for another process that is building %s.", name)
                stack.enter_context(lock.acquire())
        yield
