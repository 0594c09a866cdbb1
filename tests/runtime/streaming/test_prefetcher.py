"""The items that a `NewestItemPrefetcher` keeps."""

import itertools
import threading
from contextlib import closing
from functools import partial

from fpn_trt.runtime.streaming.prefetcher import NewestItemPrefetcher

TIMEOUT_SECONDS = 60  # Only a failing test waits this long.


def test_prefetcher_drops_item_while_next_is_being_created():
    started, may_finish = threading.Event(), threading.Event()

    def create_new_item():
        started.set()
        assert may_finish.wait(TIMEOUT_SECONDS)
        return "new"

    factories = iter([lambda: "stale", create_new_item])
    with closing(NewestItemPrefetcher(factories, close_timeout=TIMEOUT_SECONDS)) as prefetcher:
        assert started.wait(TIMEOUT_SECONDS)
        queued_items = list(prefetcher.take(block=False))
        may_finish.set()
        assert queued_items == []
        assert list(prefetcher) == ["new"]


def test_prefetcher_yields_newer_items_when_source_never_blocks():
    factories = (partial(int, index) for index in itertools.count())
    with closing(NewestItemPrefetcher(factories, close_timeout=TIMEOUT_SECONDS)) as prefetcher:
        items = list(itertools.islice(prefetcher, 10))
    assert len(items) == 10
    assert items == sorted(set(items))
