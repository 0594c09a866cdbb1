"""The `sweep` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import fpn_trt
from fpn_trt.cli.common import (
    BackendOption,
    BundleArgument,
    DeviceOption,
    ImagesArgument,
    JsonOption,
    parse_numbers,
    print_json,
    print_table,
)
from fpn_trt.cli.evaluate import LabelsOption, UprightOption
from fpn_trt.utils.filesystem import require_file
from fpn_trt.utils.text import escape_text, format_count

if TYPE_CHECKING:
    from fpn_trt.measure.sweep_results import Sweep, SweepPoint


def sweep(
    bundle: BundleArgument,
    images: ImagesArgument,
    annotations: Annotated[
        Path | None, Option(help="A COCO annotations file. Without it, accuracy is agreement with FP32.")
    ] = None,
    precisions: Annotated[
        str | None,
        Option(
            metavar="<fp32|fp16|int8,...>",
            help="Such as fp16,int8. Default: fp16 (fp32 on a CPU), and int8 if the bundle has it.",
        ),
    ] = None,
    min_sizes: Annotated[
        str | None,
        Option(metavar="<int,...>", help="Such as 800,640. Default: five, from the bundle's down to 56% of it."),
    ] = None,
    max_proposals: Annotated[
        str | None, Option(metavar="<int,...>", help="Such as 1000,300. Default: the bundle's, and 30% of it.")
    ] = None,
    batch: Annotated[int, Option(help="Images in each call for the latency. Throughput uses full batches.")] = 1,
    max_ap_drop: Annotated[
        float | None, Option(help="Select the fastest point that loses at most this much AP, or agreement in percent.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Save the selected point as this bundle.")] = None,
    plot: Annotated[Path | None, Option(help="Save a plot of the Pareto front: a .png, .svg or .pdf.")] = None,
    upright: UprightOption = None,
    labels: LabelsOption = None,
    device: DeviceOption = None,
    backend: BackendOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Find the fastest settings within an accuracy budget."""
    require_file(bundle, "the bundle")
    result = fpn_trt.sweep(
        bundle,
        images,
        annotations,
        precisions=None if precisions is None else [item.strip() for item in precisions.split(",")],  # type: ignore[misc]
        min_sizes=parse_numbers(min_sizes, "--min-sizes", int, "800,640"),
        max_proposals=parse_numbers(max_proposals, "--max-proposals", int, "1000,300"),
        batch=batch,
        max_ap_drop=max_ap_drop,
        output=output,
        plot=plot,
        device=device,
        backend=backend,  # type: ignore[arg-type]
        upright=upright,
        labels=labels,  # type: ignore[arg-type]
    )
    if as_json:
        return print_json(result)
    _print_points(result)
    if max_ap_drop is not None:
        _print_selection(result, max_ap_drop)
    for path in filter(None, (output, plot)):
        print(f"Wrote {escape_text(path)}.")


def _print_points(result: "Sweep") -> None:
    def format_row(point: "SweepPoint") -> list[object]:
        return [
            point.precision + ("*" if point.is_pareto_optimal else ""),
            point.min_size,
            point.max_proposals or "",
            "" if point.ap is None else f"{point.ap:.2f}",
            f"{point.agreement:.1%}",
            f"{point.median_ms:.2f}",
            f"{point.images_per_second:.1f}",
        ]

    points = [result.reference, *(point for point in result.points if point != result.reference)]
    print_table(["Precision", "Size", "Proposals", "AP", "Agreement", "Median ms", "Images/s"], map(format_row, points))
    device_name = result.runtimes["fp32"].device_name
    print(f"On {format_count(result.images, 'image')} and {device_name}. The first row is the reference.")
    print(f"* is Pareto-optimal. Latency is at batch {result.batch}, and throughput at {result.throughput_batch}.")


def _print_selection(result: "Sweep", max_ap_drop: float) -> None:
    selection = result.selection
    assert selection is not None
    point, metric = selection.point, "agreement" if result.reference.ap is None else "AP"
    proposals = f", max_proposals={point.max_proposals}" if point.max_proposals else ""
    print(f"Selected {point.precision}, min_size={point.min_size}{proposals}: {point.images_per_second:.1f} images/s.")
    print(
        f"Its {metric} drop is {selection.selection_drop:.2f}. On held-out images, the drop of such a selection is "
        f"{selection.held_out_drop:.2f} +/- {selection.margin:.2f} (95%)."
    )
    if selection.held_out_drop - selection.margin > max_ap_drop:
        print(f"The whole interval exceeds --max-ap-drop {max_ap_drop:g}; sweep again with more images.")
    elif selection.held_out_drop + selection.margin > max_ap_drop:
        print(f"The interval includes drops above --max-ap-drop {max_ap_drop:g}; more images would narrow it.")
