"""The command line. Commands import what they need when they run, so that `--help` does not load torch."""

import gc
import io
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from fpn_trt import __version__
from fpn_trt.cli import compile as cli_compile
from fpn_trt.cli import evaluate, maintenance, measure, predict, serve, sweep
from fpn_trt.cli import export as cli_export
from fpn_trt.cli.fast_exit import skip_finalization
from fpn_trt.data.image.limits import MAX_PIXELS, override_pillow_limit
from fpn_trt.errors import Error
from fpn_trt.utils.text import escape_text

app = typer.Typer(
    help="Run FPN detectors fast, on TensorRT and on Triton kernels.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": measure.demo,
    "export": cli_export.export,
    "build": cli_export.build,
    "compile": cli_compile.compile_bundle,
    "predict": predict.predict,
    "serve": serve.serve,
    "verify": measure.verify,
    "eval": evaluate.evaluate,
    "bench": measure.bench,
    "sweep": sweep.sweep,
    "inspect": maintenance.inspect,
    "doctor": maintenance.doctor,
    "cache": maintenance.cache,
}
for _name, _command in _COMMANDS.items():
    app.command(_name, short_help=_command.__doc__)(_command)  # Typer wraps `short_help`, but truncates a docstring.


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fpn-trt {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`. Exit with 0, with 1 if a check or some images failed, or 2 on an error."""
    with as_command():
        app(arguments, prog_name="fpn-trt")


def run_program() -> None:
    """Run `main` as a whole process. This is the entry point of `fpn-trt` and `python -m fpn_trt`."""
    with skip_finalization():
        main()


@contextmanager
def as_command() -> Iterator[None]:
    """Run the block as a command: log to standard error, and turn an `fpn_trt.Error` into a message and exit code 2."""
    # Importing and tracing allocate millions of objects, and collecting at the default threshold takes seconds.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows cannot encode every class or file name.
    log, handler = logging.getLogger("fpn_trt"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with override_pillow_limit(MAX_PIXELS):
            yield
    except Error as error:
        print("error:", "\n".join(map(escape_text, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2)
    finally:
        log.removeHandler(handler)
