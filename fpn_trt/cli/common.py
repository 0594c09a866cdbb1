"""Shared command-line arguments, their parsers, and output formatting."""

import csv
import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from fpn_trt.cli.names_file import is_names_file, read_names_file
from fpn_trt.cli.path_checks import check_config_name, check_exported_path, check_images_path, check_model_name
from fpn_trt.errors import InputError
from fpn_trt.utils.aliases import Backend, Precision
from fpn_trt.utils.text import escape_text


def format_choices(choices: Iterable[str]) -> str:
    """Return the metavar of an option with `choices`. The library validates the value, as it does for Python."""
    return f"<{'|'.join(choices)}>"


BundleArgument = Annotated[
    Path, Argument(metavar="BUNDLE", callback=check_exported_path, help="A .fpn file from `export`.")
]
ExportedFileArgument = Annotated[
    Path, Argument(metavar="FILE", callback=check_exported_path, help="A .fpn bundle, or an .onnx or .engine file.")
]
ImagesArgument = Annotated[
    Path, Argument(metavar="IMAGES", callback=check_images_path, help="A directory of images, or one image.")
]
DeviceOption = Annotated[str | None, Option(metavar="<cpu|cuda|cuda:N>", help="Default: cuda if there is a GPU.")]
BackendOption = Annotated[
    str,
    Option(metavar=format_choices(get_args(Backend)), help="What runs the model on a GPU. native is Triton kernels."),
]
PrecisionOption = Annotated[
    str | None,
    Option(metavar=format_choices(get_args(Precision)), help="Default: the bundle's, or fp16 for a new one."),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
WeightsOption = Annotated[
    str | None, Option(metavar="<path|DEFAULT>", help="A checkpoint, or DEFAULT for torchvision's COCO weights.")
]
KeyOption = Annotated[
    str | None,
    Option(metavar="<name>", help="The checkpoint's state dict, such as model_ema. Default: the non-EMA one."),
]
MinSizeOption = Annotated[int | None, Option(help="Resize each image's shorter side to this. Default: the model's.")]
MaxSizeOption = Annotated[int | None, Option(help="Resize the longer side to no more than this. Default: the model's.")]
ClassNamesOption = Annotated[
    str | None,
    Option(
        metavar="<name,...|path>",
        help="A name for each label from 0, such as background,cat,dog, or a text file with one on each line.",
    ),
]
ConfigOption = Annotated[
    str | None,
    Option(
        metavar="<path|preset>",
        callback=check_config_name,
        help="A YAML file, or coco_fp16, coco_int8 or fine_tuned. Other options override it.",
    ),
]
ReferenceOption = Annotated[
    str | None,
    Option(
        "--model",
        metavar="<model>",
        callback=check_model_name,
        help="The PyTorch model to compare with, named as for `export`.",
    ),
]
ShapesOption = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="<height>x<width>",
        help="A padded input size to tune TensorRT for, such as 800x1344. Repeatable. A standalone detector has one.",
    ),
]
MaxBatchOption = Annotated[int | None, Option(help="The maximum batch size. Default: 8.")]


def parse_shapes(texts: list[str] | None) -> list[tuple[int, int]] | None:
    """Return the (height, width) of each HEIGHTxWIDTH in `texts`, or None if there are none."""
    shapes = []
    for text in texts or []:
        height, _, width = text.lower().partition("x")
        if not (height.isdecimal() and width.isdecimal() and len(text) < 20):
            raise InputError(f"--shape is {text!r:.60}; expected HEIGHTxWIDTH, such as 800x1344.")
        shapes.append((int(height), int(width)))
    return shapes or None


def split_names(text: str | None, option: str) -> list[str] | None:
    """Split `text`, the value of `option`, at commas and line breaks. A name with a comma is quoted, as in CSV."""
    if text is None:
        return None
    lines = filter(str.strip, text.removeprefix("\ufeff").splitlines())
    try:
        return [name.strip() for row in csv.reader(lines, skipinitialspace=True) for name in row]
    except csv.Error as error:
        raise InputError(f"{option} cannot be parsed ({error}); expected comma-separated names.") from None


def parse_class_names(value: str | None) -> list[str] | None:
    """Return the names in `value`, which is a list of them or the path of a text file that contains one."""
    return split_names(read_names_file(value) if value and is_names_file(value) else value, "--class-names")


def parse_numbers[Number](
    text: str | None, option: str, number_type: Callable[[str], Number], example: str
) -> list[Number] | None:
    """Return the numbers in `text`, which is the value of `option`, separated by commas or spaces."""
    try:
        return None if text is None else [number_type(token) for token in text.replace(",", " ").split() or [text]]
    except ValueError:
        raise InputError(f"{option} is {text!r:.60}; expected comma-separated numbers, such as {example}.") from None


def load_reference_from_options(
    bundle: Path, model: str | None, weights: str | None, config: str | None, **settings: Any
) -> Any:
    """Return the PyTorch model that `model` or `config` names, or None if neither is set.

    Each of `settings` that is not None overrides the config, which overrides the settings of `bundle`.
    """
    if not (model or config):
        passed_names = [key for key, value in ({"weights": weights} | settings).items() if value is not None]
        if passed_names:
            raise InputError(f"--{passed_names[0].replace('_', '-')} describes the model to compare with; add --model.")
        return None
    from fpn_trt.measure.reference import load_reference_model
    from fpn_trt.measure.targets import read_spec
    from fpn_trt.models.config import read_config

    return load_reference_model(read_spec(bundle), read_config(config, model=model, weights=weights, **settings))


def print_json(report: Any) -> None:
    """Print a dataclass or a dict as strict JSON, in which NaN and infinity become null."""
    fields = dataclasses.asdict(report) if dataclasses.is_dataclass(report) else report  # type: ignore[arg-type]
    print(json.dumps(json.loads(json.dumps(fields, default=str), parse_constant=lambda _: None), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print the cells as plain text, so that no file or class name is interpreted as markup or an escape sequence."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD, show_header=any(header))
    for row in rows:
        table.add_row(*(Text(escape_text(cell)) for cell in row))
    Console().print(table)
