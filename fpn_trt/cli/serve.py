"""The `serve` command."""

import asyncio
import os
from typing import Annotated, Any

from typer import Option

import fpn_trt
from fpn_trt.cli.common import (
    BackendOption,
    BundleArgument,
    ClassNamesOption,
    DeviceOption,
    PrecisionOption,
    parse_class_names,
)
from fpn_trt.cli.option_groups import SettingOptions, ShapeOptions, expand_option_groups
from fpn_trt.data.image.limits import MAX_PIXELS
from fpn_trt.errors import InputError
from fpn_trt.serving.limits import Limits

MAX_TIMEOUT_SECONDS = 86_400


@expand_option_groups
def serve(
    bundle: BundleArgument,
    *,
    host: Annotated[str, Option(metavar="<address>", help="To listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 selects a free port.")] = 8000,
    max_requests: Annotated[int, Option(min=1, help="Further concurrent requests get 503.")] = Limits.max_requests,
    max_body_bytes: Annotated[int, Option(min=1, help="A larger body gets 413.")] = Limits.max_body_bytes,
    max_pixels: Annotated[int, Option(min=1, max=MAX_PIXELS, help="A larger image gets 413.")] = Limits.max_pixels,
    upload_timeout: Annotated[float, Option(help="Seconds for a body to arrive.")] = Limits.upload_timeout,
    shutdown_timeout: Annotated[
        float, Option(help="Seconds for accepted requests to finish after SIGTERM.")
    ] = Limits.shutdown_timeout,
    decode_processes: Annotated[
        int, Option(min=1, show_default=False, help="Default: one for each core, up to 6.")
    ] = Limits.decode_processes,
    score_thresh: Annotated[float | None, Option(help="A request may raise it. Default: the model's.")] = None,
    settings: SettingOptions,
    class_names: ClassNamesOption = None,
    precision: PrecisionOption = None,
    backend: BackendOption = "auto",
    device: DeviceOption = None,
    shapes: ShapeOptions,
) -> None:
    """Serve detections over HTTP, with batching, health checks and Prometheus metrics."""
    if not hasattr(os, "fork"):
        raise InputError("serve forks processes, which Windows cannot; run it in WSL or in a Linux container.")
    for option, seconds in ("--upload-timeout", upload_timeout), ("--shutdown-timeout", shutdown_timeout):
        if not 0 < seconds <= MAX_TIMEOUT_SECONDS:
            raise InputError(f"{option} is {seconds}; expected more than 0 and at most {MAX_TIMEOUT_SECONDS} seconds.")
    if not host:  # asyncio would listen on every interface.
        raise InputError("--host is empty; expected an address, such as 127.0.0.1, or 0.0.0.0 for every interface.")
    limits = Limits(max_requests, max_body_bytes, max_pixels, upload_timeout, shutdown_timeout, decode_processes)
    options: dict[str, Any] = shapes.to_arguments() | {"backend": backend, "precision": precision}
    try:
        from fpn_trt.serving.server import serve_until_signal
    except ImportError as error:
        raise InputError(
            f"serve needs the `serve` extra ({error}); run: pip install aiohttp prometheus-client"
        ) from error
    from fpn_trt.schema.overrides import override_settings

    detector = fpn_trt.load(bundle, device=device, **options)
    overrides = settings.to_arguments() | {"score_thresh": score_thresh}
    override_settings(detector, class_names=parse_class_names(class_names), **overrides)
    asyncio.run(serve_until_signal(detector, limits, host, port))
