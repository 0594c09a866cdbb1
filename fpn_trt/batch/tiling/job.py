"""Detect in large images: read slabs on threads, stream their tiles, and merge the results incrementally.

A slab is a rectangle of tiles that is read in one call.
"""

import itertools
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fpn_trt.batch.bounded_map import map_bounded
from fpn_trt.batch.image_job import FileResult, PartialResult, estimate_result_bytes, run_stream, take_detections
from fpn_trt.batch.journal import Journal
from fpn_trt.batch.tiling.grid import TilingOptions
from fpn_trt.batch.tiling.large_image import LargeImage
from fpn_trt.batch.tiling.limits import TileLimits
from fpn_trt.batch.tiling.merge import TileMerger
from fpn_trt.batch.tiling.overview import Overview
from fpn_trt.data import coco, rle
from fpn_trt.data.geo.geojson import Georeferencer
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.data.image.arrays import as_image_view
from fpn_trt.errors import InputError
from fpn_trt.modules.detector_base import Detector
from fpn_trt.modules.input_validation import DownscaleWarning
from fpn_trt.runtime.streaming.job import ImageJob
from fpn_trt.utils.aliases import Size
from fpn_trt.utils.progress import make_progress_bar
from fpn_trt.utils.text import escape_text

PROGRESS_BAR_MIN_TILES = 100  # An image with more tiles gets its own progress bar.


@dataclass
class _File:
    key: str
    image: LargeImage
    placement: Georeferencer | None  # Set for GeoJSON output.
    saved_tiles: Container[int]  # The indices of the tiles that an earlier run finished.
    overview: Overview | None

    def make_rows(self, detections: HostDetections) -> list[coco.Row]:
        """Return `detections` as GeoJSON features or as COCO results."""
        if self.placement:
            return self.placement.make_features(detections, self.key)
        return coco.make_rows(detections, self.image.grid.size)


class _Tile(NamedTuple):
    file: _File
    tile_index: int
    pixels: np.ndarray | None = None  # None if there is nothing to run.
    error: InputError | None = None
    overview_part: Any = None  # The first tile of a slab carries the slab's part of the overview.


type _Slab = tuple[_File, range] | FileResult[str]


class TiledJob:
    """Runs files in tiles. `tile_count` counts the finished tiles, including `empty_count` and `resumed_count`."""

    def __init__(
        self,
        detector: Detector,
        directory: Path,
        tiling: TilingOptions,
        *,
        geojson: bool = False,
        journal: Journal | None = None,
        save_drawing: Callable[[str, Image.Image], object] | None = None,
        labels: Sequence[int] | None = None,
        save_size: Callable[[str, Size], object] | None = None,
    ) -> None:
        """With `geojson`, rows are GeoJSON features. `journal` stores each tile's detections for a resumed run.

        `labels` and `save_size` are as in `detect_images`. Labels are filtered after merging, which compares classes.
        """
        self._labels, self._save_size = labels, save_size
        tiling.check_band_count(detector.preprocessing.channels)
        self._detector, self._directory, self._tiling, self._geojson = detector, directory, tiling, geojson
        self._journal, self._save_drawing, self._hint = journal, save_drawing, DownscaleWarning()
        self._limits = TileLimits(detector) if tiling.tile else None
        self._stream = (self._limits or detector).open_stream()
        self.tile_count = self.empty_count = self.resumed_count = 0

    def detect(self, names: Iterable[str]) -> Generator[PartialResult | FileResult[str], None, None]:
        """Yield the pieces and then the outcome of each of `names`, which are relative to the directory."""
        with run_stream(self._stream, partial(self._make_jobs, names)) as (pool, jobs):
            if self._detector.has_masks:
                results = map_bounded(pool, self._take_detections, jobs, estimate_result_bytes)
            else:
                results = map(self._take_detections, jobs)
            for first in results:
                if isinstance(key := first[0].key, FileResult):
                    yield key
                else:
                    remaining = itertools.islice(results, len(key.file.image.grid) - 1)
                    yield from self._merge_tiles(key.file, itertools.chain([first], remaining))

    def _take_detections(self, job: ImageJob) -> tuple[ImageJob, HostDetections | None]:
        return job, take_detections(self._stream, job)

    def _make_jobs(self, names: Iterable[str], pool: ThreadPoolExecutor) -> Iterator[ImageJob]:
        slabs = itertools.chain.from_iterable(map(self._start_slabs, map_bounded(pool, self._open_file, names)))
        return map(
            self._make_job, itertools.chain.from_iterable(map_bounded(pool, _read_slab, slabs, _get_reading_bytes))
        )

    def _open_file(self, name: str) -> _File | FileResult[str]:
        detector = self._detector
        try:
            image = LargeImage(
                self._directory / name, self._tiling, detector.preprocessing.channels, as_geojson=self._geojson
            )
            size, placement = image.grid.size, None
            if self._geojson and image.raster:
                placement = Georeferencer(image.raster, detector.class_names)
            elif detector.has_masks and size[0] * size[1] > rle.MAX_COCO_PIXELS:
                raise InputError(
                    f"{image.name} has {size[0] * size[1]:,} pixels, and COCO's masks allow {rle.MAX_COCO_PIXELS:,}; "
                    "pass a .geojson output, or split the raster."
                )
        except InputError as error:
            return FileResult(name, [], escape_text(error))
        saved_tiles = self._journal.get_saved_tiles(name) if self._journal else ()
        overview = Overview(size, image.grid.tile_size) if self._save_drawing else None
        return _File(name, image, placement, saved_tiles, overview)

    def _start_slabs(self, file: _File | FileResult[str]) -> Iterator[_Slab]:
        """Yield the slabs of `file`, each only after the journal has recorded it as started."""
        if isinstance(file, FileResult):
            yield file
            return
        for indices in file.image.iter_slabs():
            if self._journal:
                self._journal.mark_started(file.key, tile_count=indices.stop)
            yield file, indices

    def _make_job(self, tile: _Tile | FileResult[str]) -> ImageJob:
        if isinstance(tile, FileResult):
            return ImageJob(tile)
        key, image, preprocessing = tile._replace(pixels=None), tile.file.image, self._detector.preprocessing
        overview_bytes = 4 * tile.overview_part[0].width * tile.overview_part[0].height if tile.overview_part else 0
        if tile.pixels is None:
            return ImageJob(key, tile.error, nbytes=overview_bytes, is_error_named=True)
        if self._tiling.tile is None:
            self._hint.check(image.name, image.grid.size, preprocessing)
        try:
            view = as_image_view(tile.pixels, image.name, preprocessing.channels)
            return self._stream.create_job(key, view, retained_bytes=overview_bytes)
        except InputError as error:
            return ImageJob.from_read_error(key, error, overview_bytes)

    def _merge_tiles(
        self, file: _File, results: Iterator[tuple[ImageJob, HostDetections | None]]
    ) -> Iterator[PartialResult | FileResult[str]]:
        grid, name, limits = file.image.grid, file.image.name, self._limits
        merger, failed_count, saturated_count, message = TileMerger(grid), 0, 0, None
        try:
            for job, detections in (
                make_progress_bar("Tiles", results, len(grid)) if len(grid) > PROGRESS_BAR_MIN_TILES else results
            ):
                tile = job.key
                if job.error:
                    failed_count, message = failed_count + 1, message or escape_text(job.get_named_error(name))
                else:
                    if self._save_size and tile.tile_index == failed_count:  # The first tile that has not failed.
                        self._save_size(file.key, grid.size)
                    detections = self._load_or_save_tile(tile, detections)
                if limits and detections is not None:
                    saturated_count += limits.is_at_maximum(detections.scores)
                if file.overview and tile.overview_part:
                    file.overview.add_pixels(tile.overview_part)
                if (merged := merger.add(detections)) is not None:
                    merged = merged.filter_labels(self._labels)
                    yield PartialResult(file.key, tile.tile_index, file.make_rows(merged))
                    if file.overview:
                        file.overview.add_detections(merged)
            if file.placement:
                file.placement.report_dropped()
            if 0 < failed_count < len(grid):
                message = f"{message} That left out {failed_count} of its {len(grid)} tiles, and the others were used."
            if limits and saturated_count:
                message = f"{message or f'{name}:'} {limits.describe_maximum(saturated_count)}"
            if file.overview and self._save_drawing and failed_count < len(grid):
                self._save_drawing(file.key, file.overview.render(self._detector.class_names))
        except InputError as error:
            message = message or escape_text(error)
            for _ in results:
                pass
        yield FileResult(file.key, [], message)

    def _load_or_save_tile(self, tile: _Tile, detections: HostDetections | None) -> HostDetections | None:
        """Return the tile's detections, from the journal if an earlier run saved them, or None for an empty tile."""
        name, journal = tile.file.key, self._journal
        if journal and tile.tile_index in tile.file.saved_tiles:
            data = journal.load_tile(name, tile.tile_index)
            detections = HostDetections.from_bytes(data) if data else None
            self.resumed_count += 1
        elif journal:
            journal.save_tile(name, tile.tile_index, b"" if detections is None else detections.to_bytes())
        self.tile_count += 1
        self.empty_count += detections is None
        return detections


def _needs_reading(file: _File, indices: range) -> bool:
    return file.overview is not None or not all(index in file.saved_tiles for index in indices)


def _get_reading_bytes(slab: _Slab) -> int:
    if isinstance(slab, FileResult) or not _needs_reading(*slab):
        return 0
    file, indices = slab
    window = file.image.grid.get_window(indices[0], indices[-1])
    return file.image.estimate_read_bytes(window) + (8 * window.height * window.width if file.overview else 0)


def _read_slab(slab: _Slab) -> Sequence[_Tile | FileResult[str]]:
    return [slab] if isinstance(slab, FileResult) else _read_tiles(*slab)


def _read_tiles(file: _File, indices: range) -> list[_Tile]:
    """Read a slab, and return its tiles as views of it. Empty and saved tiles have no `pixels`."""
    if not _needs_reading(file, indices):
        return [_Tile(file, index) for index in indices]
    grid, raster = file.image.grid, file.image.raster
    try:
        pixels, valid = file.image.read(slab := grid.get_window(indices[0], indices[-1]))
    except InputError as error:
        if len(indices) > 1 and raster and not (raster.is_striped or raster.is_sequential):  # Recover the intact tiles.
            return [tile for index in indices for tile in _read_tiles(file, range(index, index + 1))]
        return [_Tile(file, index, error=InputError(*error.args)) for index in indices]
    tiles = []
    for index in indices:
        top, left, height, width = grid.get_window(index)
        region = np.s_[top - slab.top : top - slab.top + height, left - slab.left : left - slab.left + width]
        needs_detection = index not in file.saved_tiles and (valid is None or valid[region].any())
        tiles.append(_Tile(file, index, pixels[region] if needs_detection else None))
    if file.overview:
        tiles[0] = tiles[0]._replace(overview_part=file.overview.downscale_region(slab, pixels))
    return tiles
