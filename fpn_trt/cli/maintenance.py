"""The `inspect`, `doctor` and `cache` commands."""

import dataclasses
import time
from typing import Annotated

from typer import Exit, Option

from fpn_trt.cli.common import ExportedFileArgument, JsonOption, print_json, print_table
from fpn_trt.cli.inspection import format_summary_rows, summarize_file
from fpn_trt.utils.text import format_count


def inspect(path: ExportedFileArgument, as_json: JsonOption = False) -> None:
    """Show the model and the settings that a file contains."""
    summary = summarize_file(path)
    if as_json:
        print_json(summary)
    else:
        print_table(["", ""], format_summary_rows(summary))


def doctor(as_json: JsonOption = False) -> None:
    """Check the installation by running a small detector."""
    from fpn_trt.measure.doctor import run_diagnostics

    findings = run_diagnostics()
    if as_json:
        print_json([dataclasses.asdict(finding) for finding in findings])
    else:
        print_table(["", "", ""], [[item.subject, "ok" if item.ok else "FAILED", item.detail] for item in findings])
    raise Exit(0 if all(finding.ok for finding in findings) else 1)


def cache(clear: Annotated[bool, Option("--clear", help="Delete every entry.")] = False) -> None:
    """List or clear the cached engines and graphs."""
    from fpn_trt.utils import cache as disk_cache

    if clear:
        disk_cache.clear()
    entries = disk_cache.list_entries()
    if entries:
        rows = [[path.stem, f"{stat.st_size / 2**20:.1f}", time.ctime(stat.st_mtime)] for path, stat in entries]
        print_table(["Entry", "MB", "Last used"], rows)
    used_bytes = sum(stat.st_size for _, stat in entries)
    limit_bytes, directory = disk_cache.get_size_limit(), disk_cache.get_directory()
    entry_count = format_count(len(entries), "entry", "entries")
    print(f"{entry_count}, {used_bytes >> 20} of {limit_bytes >> 20} MB, in {directory}")
