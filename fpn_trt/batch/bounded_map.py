"""An ordered `map` on a thread pool, with bounds on the count and the bytes of the items in flight."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from fpn_trt.utils.cpu_count import count_usable_cores

THREAD_COUNT = min(6, count_usable_cores())  # Not `torch.get_num_threads()`, which servers often set to 1.
MAX_STAGE_BYTES = 512 << 20  # Applies separately to the decoding stage and to the drawing stage.


@contextmanager
def open_thread_pool(max_threads: int = THREAD_COUNT) -> Iterator[ThreadPoolExecutor]:
    """Open a thread pool that cancels its queued tasks on exit."""
    pool = ThreadPoolExecutor(min(max_threads, THREAD_COUNT), "fpn-trt worker")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def map_bounded[Result](
    pool: ThreadPoolExecutor,
    function: Callable[[Any], Result],
    items: Iterable[Any],
    get_nbytes: Callable[[Any], int | None] = lambda _: 0,
    max_pending: int = 2 * THREAD_COUNT + 8,
) -> Iterator[Result]:
    """Yield `function(item)` in order, with at most `max_pending` items and `MAX_STAGE_BYTES` in flight.

    An item above that size runs alone, and the next item is not requested until the consumer has taken its result.
    An item for which `get_nbytes` returns None is already a result, and is yielded immediately.
    """
    futures, byte_counts = deque[Future[Result]](), deque[int]()

    def drain_until_fits(nbytes: int) -> Iterator[Result]:
        while futures and (len(futures) > max_pending or sum(byte_counts) + nbytes > MAX_STAGE_BYTES):
            byte_counts.popleft()
            yield futures.popleft().result()

    for item in items:
        if (nbytes := get_nbytes(item)) is None:
            yield item
            continue
        yield from drain_until_fits(nbytes)
        futures.append(pool.submit(function, item))
        byte_counts.append(nbytes)
        del item
        yield from drain_until_fits(0)
    yield from drain_until_fits(MAX_STAGE_BYTES + 1)
