"""Measure start-up and the commands as a user runs them, each in a new process. Linux only.

A command's figures include its imports, and its memory is the sum over its processes.
"""

import argparse
import importlib
import itertools
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

import fpn_trt
from benchmarks import common
from fpn_trt.data.image.limits import MAX_DECODING_BYTES, MAX_PIXELS
from fpn_trt.measure.timing import synchronize_device

CACHE_VARIABLES = ("FPN_TRT_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
BACKENDS = {"start-up": "auto"} | ({"tensorrt-start-up": "tensorrt"} if common.HAS_TENSORRT else {})
# Each case starts with empty caches, and runs its commands in order. Uppercase words are placeholders.
COMMANDS = {
    "predict": {
        "100 images, empty caches": "fpn_trt predict BUNDLE 100_IMAGES --output OUTPUT",
        "100 images, cached": "fpn_trt predict BUNDLE 100_IMAGES --output OUTPUT",
        "100 images, stock": "benchmarks.peers MODEL 100_IMAGES OUTPUT",
        "1,000 images, cached": "fpn_trt predict BUNDLE 1000_IMAGES --output OUTPUT",
        "1,000 images, stock": "benchmarks.peers MODEL 1000_IMAGES OUTPUT",
    },
    "export": {
        "export, empty caches": "fpn_trt export MODEL --output BUNDLE",
        "inspect": "fpn_trt inspect BUNDLE",
        "build with heads": "fpn_trt build BUNDLE --heads --output ONNX",
    },
    "compile": {
        "compile, empty caches": "fpn_trt compile BUNDLE",
        "verify, cached": "fpn_trt verify BUNDLE 10_IMAGES --model MODEL",
        "bench, cached": "fpn_trt bench BUNDLE 10_IMAGES",
    },
    "demo": dict.fromkeys(["empty caches", "cached"], "fpn_trt demo --output DRAWING"),
    "doctor": dict.fromkeys(["empty caches", "cached"], "fpn_trt doctor"),
}
# The suffix, the pixel count, the number of copies, and Pillow's options. Most are at their format's limit.
LARGE_IMAGES: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    "48 MP JPEG": (".jpg", 48_000_000, 30, {}),
    "100 MP JPEG": (".jpg", 100_000_000, 3, {}),
    "largest JPEG": (".jpg", MAX_PIXELS, 2, {}),
    "largest progressive JPEG": (".jpg", MAX_PIXELS, 2, {"progressive": True, "subsampling": 0}),
    "largest PNG": (".png", MAX_PIXELS, 2, {"compress_level": 1}),
    "largest 16-bit TIFF": (".tif", MAX_PIXELS, 2, {}),
    "largest WebP": (".webp", MAX_DECODING_BYTES // 24, 2, {"lossless": True, "method": 0, "quality": 0}),
}


@torch.no_grad()
def measure_startup(arguments: argparse.Namespace, backend: Any) -> dict[str, float]:
    """Return the seconds from `accelerate` to a result, imports aside, then for another size and for new weights."""
    model, accelerate = common.load_reference(arguments), fpn_trt.accelerate
    if common.HAS_GPU:
        importlib.import_module("triton")
    state = {key: value * 1.001 if value.ndim == 4 else value for key, value in model.state_dict().items()}
    start, seconds = time.perf_counter(), {}
    detector = accelerate(model, backend=backend)
    for step, width in {"first_result": 1333, "another_size": 1024, "load_state_dict": 1024}.items():
        if step == "load_state_dict":
            detector.load_state_dict(state)
        detector([torch.rand(3, 800, width, device=common.DEVICE)])
        synchronize_device(common.DEVICE)
        seconds[f"{step}_seconds"], start = time.perf_counter() - start, time.perf_counter()
    return seconds


def get_tree_megabytes(root: psutil.Process) -> int:
    """Return the resident memory of `root` and its descendants. Mapped files, such as libraries, count once."""
    usages = set()  # A child that still shares its parent's memory has an equal entry.
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                usages.add(process.memory_info())
    shared_bytes = max((usage.shared for usage in usages), default=0)
    return (sum(usage.rss - usage.shared for usage in usages) + shared_bytes) >> 20


def measure_command(*words: object) -> dict[str, float]:
    """Run `python -m` with `words`, and return its duration and peak memory. A failure raises an error."""
    process = subprocess.Popen([sys.executable, "-m", *map(str, words)], stdout=subprocess.DEVNULL)
    figures = common.measure_call(process.wait, partial(get_tree_megabytes, psutil.Process(process.pid)))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return figures


def copy_images(paths: list[Path], directory: Path, count: int) -> Path:
    """Fill the new `directory` with `count` files, by repeating `paths`."""
    directory.mkdir()
    for index, path in zip(range(count), itertools.cycle(paths)):
        shutil.copy(path, directory / f"{index:04}{path.suffix}")
    return directory


def write_large_image(source: Path, path: Path, pixel_count: int, options: dict[str, Any]) -> None:
    """Enlarge `source` to at most `pixel_count` pixels, with an aspect ratio of 5 to 4."""
    import tifffile

    width = math.isqrt(pixel_count * 5 // 4)
    image = Image.open(source).convert("RGB").resize((width, pixel_count // width), Image.Resampling.BILINEAR)
    if path.suffix == ".tif":
        tifffile.imwrite(path, np.asarray(image) * np.uint16(257), photometric="rgb")
    else:
        image.save(path, **options)


def report_large_images(report: common.Report, bundle: Path, source: Path) -> None:
    """Report the peak memory of `predict` on the CPU for each of `LARGE_IMAGES`."""
    for name, (suffix, pixel_count, copy_count, options) in LARGE_IMAGES.items():
        with tempfile.TemporaryDirectory() as directory:
            common.run_in_new_process(
                write_large_image, source, path := Path(directory, f"large{suffix}"), pixel_count, options
            )
            images = copy_images([path], Path(directory, "images"), copy_count)
            figures = measure_command(
                "fpn_trt", "predict", bundle, images, "--output", f"{images}.json", "--device=cpu"
            )
        report.add_row("large-images", name, figures | {"megapixels": pixel_count / 1e6, "images": copy_count})


def main() -> None:
    parser = common.create_parser(__doc__, [*BACKENDS, *COMMANDS, "large-images"])
    parser.set_defaults(cases=[*BACKENDS, *COMMANDS])
    arguments = parser.parse_args()
    report, paths = common.Report(arguments), common.list_images(arguments.images, 100)
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        bundle = fpn_trt.export(fpn_trt.load_model(arguments.model, arguments.weights or None), directory / "model.fpn")
        placeholders: dict[str, list[object]] = {
            "MODEL": [arguments.model, *([f"--weights={arguments.weights}"] if arguments.weights else [])],
            "BUNDLE": [bundle],
            "OUTPUT": [directory / "detections.json"],
            "ONNX": [directory / "model.onnx"],
            "DRAWING": [directory / "demo.png"],
        }
        for count in 10, 100, 1000:
            placeholders[f"{count}_IMAGES"] = [copy_images(paths, directory / str(count), count)]
        for case in arguments.cases:
            os.environ |= {variable: str(directory / f"{case}-{variable}") for variable in CACHE_VARIABLES}
            if case == "large-images":
                report_large_images(report, bundle, paths[0])
            elif case in BACKENDS:
                for name in "empty caches", "cached":
                    report.add_row(case, name, common.run_in_new_process(measure_startup, arguments, BACKENDS[case]))
            else:
                for name, command in COMMANDS[case].items():
                    words = [item for word in command.split() for item in placeholders.get(word, [word])]
                    report.add_row(case, name, measure_command(*words))


if __name__ == "__main__":
    main()
