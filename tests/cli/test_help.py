"""The help, the version, and the arguments that commands share."""

from typing import get_args

import pytest
import typer

import fpn_trt
from fpn_trt.batch.formats.writer import ResultFormat
from fpn_trt.cli import app
from fpn_trt.data.categories import LabelNumbering
from fpn_trt.models.config import list_presets
from tests.support.processes import run_cli

COMMANDS = typer.main.get_command(app).commands


def test_version_option_prints_package_version(capsys):
    assert run_cli(capsys, "--version")[:2] == (0, f"fpn-trt {fpn_trt.__version__}\n")


def test_dir_lists_exactly_the_public_names():
    assert [name for name in dir(fpn_trt) if not name.startswith("_")] == sorted(fpn_trt.__all__)


def test_help_shows_whole_summary_of_each_command(capsys):
    text = " ".join(run_cli(capsys, "-h")[1].split())
    assert [name for name, command in COMMANDS.items() if f"{name} {command.help}" not in text] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_short_help_option_equals_long_one(name, capsys):
    assert run_cli(capsys, name, "-h") == (0, run_cli(capsys, name, "--help")[1], "")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_format_of_each_string_option(name, capsys):
    _, _, options = run_cli(capsys, name, "-h")[1].partition("Options:")
    assert "<str>" not in options
    assert "[str]" not in options


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("predict", f"--format <{'|'.join(get_args(ResultFormat))}>"),
        ("eval", f"--labels <{'|'.join(get_args(LabelNumbering))}>"),
        *(("export", preset) for preset in list_presets()),
    ],
)
def test_help_lists_choices_of_library(name, expected, capsys):
    assert expected in run_cli(capsys, name, "-h")[1]


@pytest.mark.parametrize("name", ["demo", "export", "build", "predict", "serve", "verify", "eval", "bench", "sweep"])
def test_command_that_runs_model_has_device_option(name, capsys):
    assert "--device <cpu|cuda|cuda:N>" in run_cli(capsys, name, "-h")[1]


@pytest.mark.parametrize("name", ["predict", "verify", "eval", "bench", "sweep"])
def test_images_are_last_positional_argument(name):
    assert [item.metavar for item in COMMANDS[name].params if item.param_type_name == "argument"][1:] == ["IMAGES"]
