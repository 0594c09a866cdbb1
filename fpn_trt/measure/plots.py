"""Charts for `sweep`, the notebook and the docs. They need matplotlib, from the `plots` extra."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fpn_trt.data.image.formats import import_optional
from fpn_trt.measure.sweep_results import Sweep, SweepPoint
from fpn_trt.utils.text import format_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HIGHLIGHT_COLOR, MUTED_COLOR = "#1a7f5a", "#9aa3ab"
_PRECISION_COLORS = {"fp32": "#555d66", "fp16": "#2f6fb5", "int8": HIGHLIGHT_COLOR}


def _create_figure(height_inches: float) -> "Figure":
    import_optional("matplotlib", "plots", "a plot")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, height_inches), dpi=110, layout="constrained")
    figure.subplots().spines[["top", "right"]].set_visible(False)
    return figure


def bars(milliseconds: Mapping[str, float], title: str) -> "Figure":
    """Plot a horizontal bar for each item of `milliseconds`, and highlight the names that start with "fpn-trt"."""
    figure = _create_figure(1.0 + 0.36 * len(milliseconds))
    (axes,), highlights = figure.axes, [name.startswith("fpn-trt") for name in milliseconds]
    colors = [
        HIGHLIGHT_COLOR if is_highlighted or not any(highlights) else MUTED_COLOR for is_highlighted in highlights
    ]
    axes.bar_label(axes.barh(list(milliseconds), list(milliseconds.values()), color=colors), fmt="%.3g ms", padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.14)
    axes.set_xlabel("milliseconds (lower is better)")
    figure.suptitle(title)
    return figure


def accuracy_against_latency(series: Mapping[str, Sequence[tuple[str, float, float]]], title: str) -> "Figure":
    """Plot each of `series` as a line through its (label, milliseconds, AP) points."""
    figure = _create_figure(4.2)
    (axes,) = figure.axes
    for name, points in series.items():
        axes.plot([point[1] for point in points], [point[2] for point in points], marker="o", label=name)
        for label, milliseconds, ap in points:
            axes.annotate(label, (milliseconds, ap), xytext=(4, -11), textcoords="offset points", fontsize=8)
    axes.set(xscale="log", xlabel="milliseconds an image", ylabel="COCO AP", title=title)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.tick_params(axis="x", which="minor", labelsize=7)
    axes.legend(frameon=False)
    return figure


def plot_pareto_front(result: Sweep) -> "Figure":
    """Plot each point's accuracy against its throughput, with the Pareto front, the reference and any selection."""
    figure = _create_figure(4.8)
    (axes,) = figure.axes
    axes.axhline(result.reference.accuracy, color=MUTED_COLOR, linestyle=":", label="FP32 at the bundle's settings")
    front = sorted((point for point in result.points if point.is_pareto_optimal), key=lambda p: p.images_per_second)
    axes.plot(*_get_coordinates(front), color=MUTED_COLOR, zorder=1, label="Pareto front (min_size / proposals)")
    for precision, color in _PRECISION_COLORS.items():
        if points := [point for point in result.points if point.precision == precision]:
            axes.scatter(*_get_coordinates(points), color=color, label=precision.upper())
    for point in front:
        label = f"{point.min_size} / {point.max_proposals}" if point.max_proposals else str(point.min_size)
        position = point.images_per_second, point.accuracy
        axes.annotate(label, position, xytext=(6, 5), textcoords="offset points", fontsize=8)
    if result.selection:
        selected = _get_coordinates([result.selection.point])
        axes.scatter(*selected, s=170, facecolors="none", edgecolors="#c2410c", label="Selected")
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.set(
        xlabel=f"images a second, in batches of {result.throughput_batch}",
        ylabel="agreement with FP32, %" if result.reference.ap is None else "COCO box AP",
        title=f"{result.runtimes['fp32'].device_name}, {format_count(result.images, 'image')}",
    )
    axes.legend(frameon=False, fontsize=8)
    return figure


def _get_coordinates(points: Sequence[SweepPoint]) -> tuple[list[float], list[float]]:
    return [point.images_per_second for point in points], [point.accuracy for point in points]
