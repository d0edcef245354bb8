"""Decodes uploads on one thread pool for all requests. A file of a few kilobytes can decode to hundreds of MB."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tclds_rt.images.reading import OpenFile
from tclds_rt.iterators import map_with_prefetch

Decoded = TypeVar("Decoded")


class DecoderPool:
    """A semaphore would not bound memory use: malloc caches freed memory per thread, so threads must be reused."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._executor = ThreadPoolExecutor(thread_count, "tclds decoding")

    def decode_files(
        self, decode_file: Callable[[OpenFile], Decoded], files: list[OpenFile], prefetch_count: int = 1
    ) -> Iterator[Decoded]:
        """Yield `decode_file` of each of `files`, in order.

        Only a few files are queued at a time, so concurrent requests interleave. Prefetched results stay in memory
        until they are consumed.
        """
        return map_with_prefetch(
            lambda file: self._executor.submit(decode_file, file).result(), files, self._thread_count, prefetch_count
        )
