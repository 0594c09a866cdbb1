"""Pass an upload from the frontend through a decoding process and the detector's process, and encode the reply."""

from collections.abc import Sequence
from functools import partial

from fpn_trt.errors import InputError
from fpn_trt.serving import replies
from fpn_trt.serving.channel import AsyncChannel
from fpn_trt.serving.decoding import Upload, decode_upload, warm_up_decoder
from fpn_trt.serving.limits import Limits
from fpn_trt.serving.process_pool import ProcessPool
from fpn_trt.serving.replies import ImageResult, Reply
from fpn_trt.serving.slots import ImageLayout, Slots


class Pipeline:
    """Runs up to `limits.max_requests` concurrent calls of `detect`."""

    def __init__(self, backend: AsyncChannel, slots: Slots, limits: Limits, class_names: Sequence[str] | None) -> None:
        self._backend, self._slots, self._limits, self._class_names = backend, slots, limits, class_names
        self._pool = ProcessPool([self._decode, self._encode])
        self._free_slots, self._busy_count = list[int](), 0  # A stack, so that a light load touches few slots.

    async def start(self) -> None:
        warm_up_decoder()  # Before the fork, so that the processes share what it loads.
        await self._pool.start(self._limits.decode_processes)

    async def close(self) -> None:
        await self._pool.close()

    async def check_device(self) -> Reply:
        """Return the reply to a liveness probe, once the detector's process has run a kernel."""
        reply: Reply = await self._backend.call("check_device")
        return reply

    async def detect(self, upload: Upload, score_thresh: float | None) -> Reply:
        """Return the reply to `upload`. Canceling this drops an image that has not started."""
        slot = self._free_slots.pop() if self._free_slots else self._busy_count
        self._busy_count += 1
        try:
            result = await self._detect_in_slot(slot, upload)
        finally:
            self._slots.trim(slot)
            self._free_slots.append(slot)
            self._busy_count -= 1
        if isinstance(result, Reply):
            return result
        if result.detections.masks:  # Encoding them here would delay every other request.
            return await self._pool.run(self._encode, result, score_thresh)
        return self._encode(result, score_thresh)

    async def _detect_in_slot(self, slot: int, upload: Upload) -> ImageResult | Reply:
        """Return only once no other process uses `slot`, even if canceled."""
        cancel = partial(self._slots.cancel, slot)
        self._slots.write_body(slot, upload.data)
        layout = await self._pool.run(self._decode, slot, len(upload.data), upload.is_compressed, on_cancel=cancel)
        if isinstance(layout, Reply):
            return layout
        result: ImageResult | Reply = await self._backend.call("detect", slot, layout, on_cancel=cancel)
        return result

    def _decode(self, slot: int, byte_count: int, is_compressed: bool) -> ImageLayout | Reply:
        """Replace the body in `slot` by its pixels. This runs in a process of the pool."""
        if self._slots.is_cancelled(slot):
            return replies.DISCONNECTED_REPLY
        try:
            image = decode_upload(Upload(self._slots.read_body(slot, byte_count), is_compressed), self._limits)
        except InputError as error:
            return replies.make_refusal(error)
        return self._slots.write_image(slot, image)

    def _encode(self, result: ImageResult, score_thresh: float | None) -> Reply:
        return replies.make_detections_reply(result, self._class_names, score_thresh)
