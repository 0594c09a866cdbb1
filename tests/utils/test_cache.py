"""The disk cache under corruption, failed writes, other users and its size limit."""

import errno
import os
from types import SimpleNamespace

import pytest

import fpn_trt
from fpn_trt.utils import cache
from fpn_trt.utils.filesystem import open_atomic
from tests.support.processes import run_cli
from tests.support.small_backbone import SmallBackbone


@pytest.fixture(params=[errno.ENOSPC, errno.EROFS])
def write_errno(request, monkeypatch):
    """Make every `fsync` fail as on a full or a read-only disk, and return the error number."""

    def fail_fsync(_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(os, "fsync", fail_fsync)
    return request.param


def test_key_changes_with_any_source_file(tmp_path, monkeypatch):
    keys = set()
    for index in range(2):
        (path := tmp_path / f"{index}/kernels/conv/a.py").parent.mkdir(parents=True)
        path.write_text(f"a = {index}")
        monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", tmp_path / str(index))
        keys.add(cache.make_key("trace"))
    assert len(keys) == 2


@pytest.mark.parametrize("corrupt", [lambda data: data[:-1], lambda data: data[:-1] + b"!", lambda data: b""])
def test_fetch_rebuilds_corrupt_entry_once(empty_cache, corrupt):
    cache.get_or_create("a", lambda: b"first")
    (path := empty_cache / "a.entry").write_bytes(corrupt(path.read_bytes()))
    assert cache.get_or_create("a", lambda: b"second") == b"second"
    assert cache.get_or_create("a", lambda: b"third") == b"second"


def test_read_rejects_renamed_entry(empty_cache):
    cache.write_entry("a", b"data")
    (empty_cache / "a.entry").rename(empty_cache / "b.entry")
    assert cache.read_entry("b") is None


def test_fetch_returns_data_and_leaves_no_partial_file_when_write_fails(empty_cache, write_errno):
    assert cache.get_or_create("a", lambda: b"data") == b"data"
    assert {path.suffix for path in empty_cache.iterdir()} <= {".lock"}


def test_export_keeps_existing_file_when_write_fails(empty_cache, tmp_path, write_errno):
    (path := tmp_path / "output" / "a.onnx").parent.mkdir()
    path.write_bytes(b"the previous export")
    with pytest.raises(fpn_trt.InputError, match=os.strerror(write_errno)):
        fpn_trt.export(SmallBackbone(), path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"the previous export"


def test_fetch_returns_data_when_directory_cannot_be_created(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FPN_TRT_CACHE", str(tmp_path / "file" / "cache"))
    assert cache.get_or_create("a", lambda: b"data") == b"data"


def test_fetch_creates_private_files(empty_cache):
    cache.get_or_create("a", lambda: b"data")
    assert all(path.stat().st_mode & 0o077 == 0 for path in [empty_cache, *empty_cache.iterdir()])


def test_fetch_rejects_world_writable_directory(empty_cache):
    cache.get_or_create("a", lambda: b"data")
    empty_cache.chmod(0o777)
    with pytest.raises(fpn_trt.EngineError, match="other users"):
        cache.get_or_create("a", lambda: b"data")


def test_write_evicts_least_recently_used_entry(empty_cache, monkeypatch):
    monkeypatch.setenv("FPN_TRT_CACHE_MB", "1")
    for timestamp, name in enumerate(["used", "idle"]):
        cache.write_entry(name, bytes(400_000))
        os.utime(empty_cache / f"{name}.entry", (timestamp, timestamp))
    cache.read_entry("used")
    cache.write_entry("new", bytes(400_000))
    assert {path.stem for path, _ in cache.list_entries()} == {"used", "new"}


def test_cache_command_lists_entries(empty_cache, capsys):
    cache.write_entry("trace-0123", b"data")
    assert "trace-0123" in run_cli(capsys, "cache")[1]


def test_cache_command_clears_entries(empty_cache, capsys):
    cache.write_entry("a", b"data")
    assert "0 entries" in run_cli(capsys, "cache", "--clear")[1]


def test_read_finds_entry_in_moved_directory_and_creates_no_file(empty_cache, tmp_path, monkeypatch):
    cache.write_entry(name := cache.make_key("trace"), b"data")
    monkeypatch.setenv("FPN_TRT_CACHE", str(moved := empty_cache.rename(tmp_path / "moved")))
    monkeypatch.setenv("FPN_TRT_CACHE_MB", "0")
    assert cache.get_or_create(cache.make_key("trace"), lambda: b"rebuilt") == b"data"
    assert [path.stem for path in moved.iterdir()] == [name]


@pytest.fixture
def foreign_cache(empty_cache, monkeypatch):
    """Return a function that mounts a cache of another user, with the entry "a", with `statvfs` flags."""
    cache.write_entry("a", b"data")
    if os.geteuid() == 0:  # Root is always trusted.
        os.chown(empty_cache, 1234, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    return lambda flags: monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=flags))


def test_read_accepts_other_owner_on_read_only_mount(foreign_cache):
    foreign_cache(os.ST_RDONLY)
    assert cache.read_entry("a") == b"data"


def test_read_rejects_other_owner_on_writable_mount(foreign_cache):
    foreign_cache(0)
    with pytest.raises(fpn_trt.EngineError, match="other users"):
        cache.read_entry("a")


def test_read_rejects_world_writable_directory_on_read_only_mount(foreign_cache, empty_cache):
    foreign_cache(os.ST_RDONLY)
    empty_cache.chmod(0o777)
    with pytest.raises(fpn_trt.EngineError, match="other users"):
        cache.read_entry("a")


@pytest.mark.parametrize(("mode", "expected"), [(0o666, [0o755, 0o644, 0o600]), (0o600, [0o700, 0o600, 0o600])])
def test_share_entries_copies_read_permissions_to_recorded_entries_only(empty_cache, mode, expected):
    cache.write_entry("other", b"")
    with cache.record_entries() as paths:
        cache.write_entry("used", b"")
    cache.share_entries(paths, mode)
    assert [(empty_cache / name).stat().st_mode & 0o777 for name in ["", "used.entry", "other.entry"]] == expected


@pytest.mark.parametrize("remove", [lambda name: cache.get_or_create(name, bytes), lambda _: cache.clear()])
def test_partial_file_of_killed_writer_is_removed_when_name_is_long(empty_cache, remove):
    name = cache.make_key("refittable")
    writer = open_atomic(empty_cache / f"{name}.entry")
    writer.__enter__()
    remove(name)
    assert list(empty_cache.glob(".*.partial")) == []
