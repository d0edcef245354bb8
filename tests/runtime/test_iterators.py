import itertools
import threading

from tclds_rt.iterators import map_with_prefetch, prefetch_items


def test_prefetch_reads_all_items_on_another_thread():
    items = list(prefetch_items(((number, threading.current_thread()) for number in range(9)), prefetch_count=2))
    assert [number for number, _ in items] == list(range(9))
    assert threading.current_thread() not in {thread for _, thread in items}


def test_map_with_prefetch_preserves_order_and_bounds_read_ahead():
    numbers = itertools.count()
    values = map_with_prefetch(str, numbers, worker_count=2, prefetch_count=3)
    assert list(itertools.islice(values, 4)) == ["0", "1", "2", "3"]
    assert next(numbers) <= 4 + 2 + 3
