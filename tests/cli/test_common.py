"""The parsers and the output that commands share."""

import os

import pytest

import fpn_trt
from fpn_trt.cli import names_file
from fpn_trt.cli.common import parse_class_names, parse_numbers
from fpn_trt.models import tiny
from tests.support.processes import RUN_PROGRAM, start_python, wait_for_process


def test_parse_class_names_accepts_lines_of_windows_file():
    assert parse_class_names('\ufeffnone\r\n"oval, round"\r\n  \r\nété\r') == ["none", "oval, round", "été"]


def test_parse_class_names_refuses_oversized_field():
    with pytest.raises(fpn_trt.InputError, match="comma-separated names"):
        parse_class_names("a" * 200_000)


@pytest.mark.slow
def test_table_escapes_name_that_stdout_cannot_encode(tmp_path):
    path = fpn_trt.export(tiny.detector(), tmp_path / "a.fpn", class_names=["none", "猫", "b", "c"])
    process = start_python(RUN_PROGRAM, "inspect", path, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "\\u732b" in wait_for_process(process)


def test_parse_class_names_reads_file(tmp_path):
    (path := tmp_path / "names").write_bytes('\ufeffnone\r\n"oval, round"\r\nété\r\n'.encode())
    assert parse_class_names(str(path)) == ["none", "oval, round", "été"]


@pytest.mark.parametrize("names", [["cat"], ["cat", "notes.txt"], ["tv/monitor"]])
def test_parse_class_names_keeps_names_that_resemble_paths(names):
    assert parse_class_names(",".join(names)) == names


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("names.txt", None, "is not a file"),
        ("names.txt", "cat".encode("utf-16"), "expected a UTF-8 text file"),
        ("names.json", b'["cat", "dog"]', "is the .json file"),
        ("names.txt", b"cat\n" * 10, "exceeds"),
    ],
)
def test_parse_class_names_refuses_unusable_file(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(names_file, "MAX_FILE_BYTES", 32)
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(fpn_trt.InputError, match=message):
        parse_class_names(str(tmp_path / name))


@pytest.mark.parametrize("text", ["", ",", "1,a"])
def test_parse_numbers_refuses_empty_or_non_numeric_list(text):
    with pytest.raises(fpn_trt.InputError, match="expected comma-separated numbers"):
        parse_numbers(text, "--min-sizes", int, "800,640")
