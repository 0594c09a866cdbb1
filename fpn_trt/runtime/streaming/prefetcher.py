"""Prefetch a bounded number of items on a separate thread, so that a blocking source does not block the consumer."""

import atexit
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

import torch


class Prefetcher[Item]:
    """An item counts against the limits from when it is read until it is released."""

    def __init__(
        self,
        items: Iterator[Item],
        get_nbytes: Callable[[Item], int],
        *,
        max_count: int,
        max_bytes: int,
        close_timeout: float | None,
    ) -> None:
        """Start reading `items`, and pause while `max_count` items or `max_bytes` bytes are unreleased.

        `close` waits up to `close_timeout` seconds for the source. The source runs under the caller's CUDA stream and
        autograd mode, as it would in a plain loop.
        """
        self.exhausted = False  # Whether `take` has yielded the last item.
        self.source_error: BaseException | None = None
        self._get_nbytes, self._close_timeout = get_nbytes, close_timeout
        self._max_count, self._max_bytes = max_count, max_bytes
        self._count, self._bytes, self._closed = 0, 0, False
        self._condition, self._queue = threading.Condition(), SimpleQueue[Item | None]()
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        modes = {"inference_mode": torch.is_inference_mode_enabled(), "grad_enabled": torch.is_grad_enabled()}
        self._thread = threading.Thread(
            target=self._read_source, args=(items, stream), kwargs=modes, name="fpn-trt reader", daemon=True
        )
        atexit.register(self.close)  # Python aborts if it exits while a daemon thread is inside torch.
        self._thread.start()

    def _read_source(
        self, items: Iterator[Item], stream: torch.cuda.Stream | None, *, inference_mode: bool, grad_enabled: bool
    ) -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)
            with torch.inference_mode(inference_mode), torch.set_grad_enabled(grad_enabled):
                while self._wait_for_capacity():
                    self._enqueue(next(items))
        except StopIteration:
            pass
        except BaseException as error:
            self.source_error = error
        finally:
            self._queue.put(None)

    def _wait_for_capacity(self) -> bool:
        """Block until another item fits in the limits. Return False if the prefetcher was closed."""
        with self._condition:
            self._condition.wait_for(
                lambda: self._closed or (self._count < self._max_count and self._bytes < self._max_bytes)
            )
            return not self._closed

    def _enqueue(self, item: Item) -> None:
        with self._condition:
            self._count, self._bytes = self._count + 1, self._bytes + self._get_nbytes(item)
        self._queue.put(item)

    def take(self, *, block: bool) -> Iterator[Item]:
        """Yield the queued items. With `block`, wait for at least one, unless the source is exhausted."""
        while not self.exhausted and (block or not self._queue.empty()):
            item, block = self._queue.get(), False
            if item is None:
                self.exhausted = True
            else:
                yield item

    def release(self, nbytes: int) -> None:
        """Stop counting one item of `nbytes` bytes against the limits."""
        with self._condition:
            self._count, self._bytes = self._count - 1, self._bytes - nbytes
            self._condition.notify()

    def close(self) -> None:
        """Stop reading, and wait for the item that is being read, so that the caller may close the source."""
        atexit.unregister(self.close)
        with self._condition:
            self._closed = True
            self._condition.notify()
        if threading.current_thread() is not self._thread:  # The garbage collector may call this on any thread.
            self._thread.join(self._close_timeout)


class NewestItemPrefetcher[Item](Prefetcher[Item]):
    """Reads without pausing, and keeps only the newest item, which needs no `release`."""

    def __init__(self, factories: Iterator[Callable[[], Item]], *, close_timeout: float | None) -> None:
        """Start reading `factories`, and call each one for its item. An item is stale once the next factory is read."""
        self._is_consumer_waiting = False
        items = map(self._create_item, factories)
        super().__init__(items, lambda _: 0, max_count=1, max_bytes=1, close_timeout=close_timeout)

    def __iter__(self) -> Iterator[Item]:
        """Yield the newest item, waiting for one if necessary, until the source is exhausted."""
        while True:
            self._is_consumer_waiting = True
            item, self._is_consumer_waiting = self._queue.get(), False
            if item is None:
                return
            yield item

    def _create_item(self, factory: Callable[[], Item]) -> Item:
        if not self._is_consumer_waiting:  # Otherwise a source that never blocks could starve the consumer.
            self._drop_queued_item()
        return factory()

    def _enqueue(self, item: Item) -> None:
        self._drop_queued_item()
        self._queue.put(item)

    def _drop_queued_item(self) -> None:
        with suppress(Empty):
            self._queue.get_nowait()
