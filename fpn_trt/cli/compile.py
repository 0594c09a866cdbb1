"""The `compile` command."""

from typing import Annotated, cast

from typer import Option

from fpn_trt.cli.common import BackendOption, BundleArgument, DeviceOption, PrecisionOption
from fpn_trt.cli.option_groups import ShapeOptions, expand_option_groups
from fpn_trt.errors import InputError
from fpn_trt.utils.aliases import Backend
from fpn_trt.utils.filesystem import require_file
from fpn_trt.utils.text import format_count


@expand_option_groups
def compile_bundle(
    bundle: BundleArgument,
    *,
    architecture: Annotated[
        str | None, Option(metavar="SM<number>", help="Compile without a GPU for this one, such as SM89.")
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Time the kernels' configs and both backends, and keep the fastest.")
    ] = False,
    precision: PrecisionOption = None,
    backend: BackendOption = "auto",
    device: DeviceOption = None,
    shapes: ShapeOptions,
) -> None:
    """Fill the cache, so that later starts with the same options are quick."""
    overrides = shapes.to_arguments() | {"precision": precision}
    if architecture is not None and (tune or device):
        raise InputError(f"{'--tune' if tune else '--device'} uses a GPU, but --architecture uses none; pass only one.")
    mode = require_file(bundle, "the bundle").stat().st_mode

    from fpn_trt.api import read_bundle_options
    from fpn_trt.bundle.serialization import read_bundle
    from fpn_trt.runtime import ahead_of_time
    from fpn_trt.runtime.platform import as_device, resolve_platform
    from fpn_trt.utils import cache

    options = read_bundle_options(bundle, **overrides)
    if architecture is not None:
        platform = ahead_of_time.resolve_architecture(architecture, cast(Backend, backend), options)
    elif as_device(device).type == "cpu":
        raise InputError(
            "the device is cpu, for which there is nothing to compile. Run this on the GPU or, without --tune, name "
            "the GPU's architecture, as in --architecture SM89."
        )
    else:
        platform = resolve_platform(as_device(device), cast(Backend, backend), options)
    with ahead_of_time.require_stored_entries(mode) as report:
        definition = read_bundle(bundle)[0]
        if platform.is_dry_run:
            report.remaining_steps = ahead_of_time.compile_for_architecture(definition, options, platform)
        else:
            ahead_of_time.compile_on_gpu(definition, options, platform, tune=tune)
    entry_count = format_count(report.entry_count, "entry", "entries")
    print(f"{entry_count}, {report.byte_count / 2**20:.1f} MB, in {cache.get_directory()}")
    if report.remaining_steps:
        print("The first start on the GPU will:", *report.remaining_steps, sep="\n- ")
