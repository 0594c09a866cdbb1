"""Detect objects in a video: decode and convert frames before the detector's stream, and draw and encode after it."""

import itertools
from collections.abc import Container, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from fpn_trt.batch.bounded_map import THREAD_COUNT, map_bounded
from fpn_trt.batch.image_job import FileResult, PartialResult, estimate_result_bytes, run_stream, take_detections
from fpn_trt.batch.tiling.grid import TileGrid, TilingOptions
from fpn_trt.batch.tiling.limits import TileLimits
from fpn_trt.batch.tiling.merge import TileMerger
from fpn_trt.data import coco
from fpn_trt.data.drawing import draw_detections
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.data.image.arrays import as_image_view
from fpn_trt.data.video.reader import VideoFrame, VideoReader
from fpn_trt.data.video.writer import open_video_writer
from fpn_trt.data.video.yuv import Yuv420Format
from fpn_trt.errors import InputError
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.modules.detector_base import Detector
from fpn_trt.modules.input_validation import DownscaleWarning
from fpn_trt.runtime.streaming.job import ImageJob, to_image_error
from fpn_trt.runtime.video_upload import get_conversion_workspace, upload_frames
from fpn_trt.utils.progress import make_progress_bar
from fpn_trt.utils.text import escape_text

CONVERSION_THREAD_COUNT = 3  # More threads only contend for the GIL.
MAX_UPLOAD_FRAMES, MAX_UPLOAD_BYTES = 8, 32 << 20


class _UploadGroup(NamedTuple):
    """Frames that are uploaded together. A frame that only the host can convert has no `yuv_format`, and is alone."""

    yuv_format: Yuv420Format | None
    frames: list[VideoFrame]


class _FrameKey(NamedTuple):
    """The key of a frame's jobs. It retains the `pixels` only if the frame is to be drawn."""

    number: int
    time: float
    grid: TileGrid | None = None
    pixels: np.ndarray | None = None


class _FrameResult(NamedTuple):
    key: _FrameKey
    rows: list[coco.Row]
    drawn_image: Image.Image | None = None
    error: InputError | None = None
    saturated_tile_count: int = 0


class VideoJob:
    """Runs a detector on videos. `frames` counts the frames that it has run, and `resumed` those that it skipped."""

    def __init__(
        self,
        detector: Detector,
        tiling: TilingOptions,
        hint: DownscaleWarning,
        *,
        labels: Sequence[int] | None = None,
        frame_stride: int = 1,
    ) -> None:
        """Run the frames whose index is a multiple of `frame_stride`. With `labels`, drop other detections."""
        self._labels, self._frame_stride = labels, frame_stride
        self._detector, self._tiling, self._hint = detector, tiling, hint
        self._limits = TileLimits(detector) if tiling.tile else None
        self._stream = (self._limits or detector).open_stream()
        self.frame_count = self.resumed_count = 0

    def detect(
        self, path: Path, key: str, saved_frames: Container[int], drawing_path: Path | None
    ) -> Generator[PartialResult | FileResult[str], None, None]:
        """Yield a piece for each frame that is not in `saved_frames`, then the outcome. Drawing needs every frame."""
        try:
            if self._tiling.needs_raster:
                raise InputError(
                    f"{escape_text(path)} is a video, but bands and value_range are for rasters; run it separately."
                )
            reader = VideoReader(path)
        except InputError as error:
            yield FileResult(key, [], escape_text(error))
            return
        errors, saturated_count = list[str](), 0
        frames = self._read_frames(reader, () if drawing_path else saved_frames)
        create_jobs = partial(self._create_jobs, frames, keep_pixels=drawing_path is not None)
        finish_on_pool = drawing_path or self._detector.has_masks
        thread_count = THREAD_COUNT if finish_on_pool else CONVERSION_THREAD_COUNT
        with closing(reader), run_stream(self._stream, create_jobs, thread_count) as (pool, jobs), ExitStack() as stack:
            if finish_on_pool:
                results = map_bounded(pool, self._finish_frame, _group_by_frame(jobs), _estimate_result_bytes)
            else:
                results = map(self._finish_frame, _group_by_frame(jobs))
            if drawing_path:
                results = stack.enter_context(closing(_write_drawn_frames(results, reader, drawing_path, errors)))
            for result in make_progress_bar("Frames", results):
                if result.error is None:
                    self.frame_count += 1
                    saturated_count += result.saturated_tile_count
                    yield PartialResult(key, result.key.number, result.rows)
                elif not errors:
                    errors.append(f"{reader.name}, at frame {result.key.number}: {escape_text(result.error)}")
        if self._limits and saturated_count:
            errors.append(f"{reader.name}: {self._limits.describe_maximum(saturated_count)}")
        yield FileResult(key, [], " ".join(filter(None, [reader.describe_damage(), *errors])) or None)

    def _read_frames(self, reader: VideoReader, saved_frames: Container[int]) -> Iterator[VideoFrame]:
        skipped_count = 0
        for frame in reader.read_frames():
            if frame.frame_index % self._frame_stride:
                continue
            if frame.frame_index in saved_frames:
                skipped_count += 1
                continue
            if self._tiling.tile is None:
                self._hint.check(reader.name, frame.size, self._detector.preprocessing)
            yield frame
        self.resumed_count += skipped_count

    def _create_jobs(
        self, frames: Iterator[VideoFrame], pool: ThreadPoolExecutor, *, keep_pixels: bool
    ) -> Iterator[ImageJob]:
        workspace = None if keep_pixels else get_conversion_workspace(self._detector.device)
        if workspace is None:
            convert = partial(self._convert_on_host, keep_pixels=keep_pixels)
            return itertools.chain.from_iterable(map_bounded(pool, convert, frames, _estimate_frame_bytes))
        job_lists = map_bounded(
            pool,
            partial(self._convert_group, workspace),
            _group_for_upload(frames),
            lambda group: sum(map(_estimate_frame_bytes, group.frames)),
            CONVERSION_THREAD_COUNT,
        )
        return itertools.chain.from_iterable(job_lists)

    def _convert_group(self, workspace: Workspace, group: _UploadGroup) -> list[ImageJob]:
        if group.yuv_format is None:
            return [job for frame in group.frames for job in self._convert_on_host(frame)]
        with self._stream.use_upload_stream():
            try:
                images = upload_frames(workspace, group.frames, group.yuv_format)
            except Exception as error:
                return [_create_failed_job(frame, error) for frame in group.frames]
            return [job for pair in zip(group.frames, images, strict=True) for job in self._create_tile_jobs(*pair)]

    def _convert_on_host(self, frame: VideoFrame, *, keep_pixels: bool = False) -> list[ImageJob]:
        """Convert and upload a frame. This runs on several threads, since one cannot saturate a GPU."""
        try:
            pixels = frame.to_rgb()
        except InputError as error:
            return [_create_failed_job(frame, error)]
        return self._create_tile_jobs(frame, pixels, pixels if keep_pixels else None)

    def _create_tile_jobs(
        self, frame: VideoFrame, image: np.ndarray | Tensor, pixels: np.ndarray | None = None
    ) -> list[ImageJob]:
        """Return a job for each tile of `image`. `pixels` are retained for drawing."""
        try:
            view = as_image_view(image, "the frame", self._stream.config.channels)
        except InputError as error:
            return [_create_failed_job(frame, error)]
        key = _FrameKey(frame.frame_index, frame.time, grid := TileGrid(view.size, self._tiling), pixels)
        tiles = [view] if len(grid) == 1 else (view.crop(*grid.get_window(index)) for index in range(len(grid)))
        return [self._stream.create_job(key, tile) for tile in tiles]

    def _finish_frame(self, jobs: list[ImageJob]) -> _FrameResult:
        """Merge the detections of one frame's tiles, and draw them if the frame has retained its pixels."""
        key, tiles = jobs[0].key, [take_detections(self._stream, job) for job in jobs]
        image = None if key.pixels is None else Image.fromarray(key.pixels)
        if error := next((job.error for job in jobs if job.error), None):
            return _FrameResult(key, [], image, error)
        detections = tiles[0]
        if len(tiles) > 1:
            detections = HostDetections.concatenate(
                [part for part in map(TileMerger(key.grid).add, tiles) if part is not None]
            )
        assert detections is not None
        detections = detections.filter_labels(self._labels)
        if image:
            draw_detections(image, detections, self._detector.class_names)
        rows = coco.make_rows(detections, key.grid.size, frame=key.number, time=round(key.time, 6))
        limits = self._limits
        saturated_count = sum(limits.is_at_maximum(tile.scores) for tile in tiles if tile) if limits else 0
        return _FrameResult(key, rows, image, saturated_tile_count=saturated_count)


def _group_for_upload(frames: Iterator[VideoFrame]) -> Iterator[_UploadGroup]:
    for yuv_format, run in itertools.groupby(frames, lambda frame: Yuv420Format.from_frame(frame.av_frame)):
        max_count = max(1, min(MAX_UPLOAD_FRAMES, MAX_UPLOAD_BYTES // yuv_format.nbytes)) if yuv_format else 1
        while group := list(itertools.islice(run, max_count)):
            yield _UploadGroup(yuv_format, group)


def _create_failed_job(frame: VideoFrame, error: Exception) -> ImageJob:
    return ImageJob(_FrameKey(frame.frame_index, frame.time), to_image_error(error))


def _group_by_frame(jobs: Iterator[ImageJob]) -> Iterator[list[ImageJob]]:
    for job in jobs:
        yield [job, *itertools.islice(jobs, len(job.key.grid) - 1 if job.key.grid else 0)]


def _estimate_frame_bytes(frame: VideoFrame) -> int:
    """Return the size of the decoded frame plus that of its RGB copy."""
    return 5 * frame.size[0] * frame.size[1]


def _estimate_result_bytes(jobs: list[ImageJob]) -> int:
    return sum(estimate_result_bytes(job) + 3 * job.nbytes for job in jobs)


def _write_drawn_frames(
    results: Iterator[_FrameResult], source: VideoReader, path: Path, errors: list[str]
) -> Generator[_FrameResult, None, None]:
    """Yield `results`, and write their images to `path`. If that fails, append to `errors` and yield the rest."""
    try:
        with ExitStack() as stack:
            write_frame = None
            for result in results:
                yield result
                if image := result.drawn_image:
                    write_frame = write_frame or stack.enter_context(open_video_writer(path, source, image.size))
                    write_frame(image, result.key.time)
    except InputError as error:
        errors.append(escape_text(error))
        yield from results
