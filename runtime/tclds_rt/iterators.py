"""Batching and prefetching for iterators."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")
Progress = Callable[[Iterable, str, int], Iterable]
"""A function `(items, description, total)` that yields `items` and reports progress."""


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield `items` in lists of at most `size`, like `itertools.batched`, which Python 3.10 lacks."""
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        is_last = len(batch) < size
        yield batch
        if is_last:
            return


def map_with_prefetch(
    function: Callable[[Item], Value], items: Iterable[Item], worker_count: int, prefetch_count: int
) -> Iterator[Value]:
    """Yield `function(item)` for each of `items`, in order, computed on `worker_count` threads.

    At most `worker_count + prefetch_count` items are submitted ahead of the consumer.
    """
    if isinstance(items, list) and len(items) == 1:  # A thread would only add latency.
        yield function(items[0])
        return
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[Value]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= worker_count + prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_items(items: Iterator[Item], prefetch_count: int) -> Iterator[Item]:
    """Return an iterator that reads `items` on another thread, `prefetch_count` ahead. No item may be None."""
    prefetched = map_with_prefetch(
        lambda _: next(items, None), itertools.repeat(None), worker_count=1, prefetch_count=prefetch_count
    )
    return iter(prefetched.__next__, None)
