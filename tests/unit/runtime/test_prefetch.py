"""Reading ahead in a thread."""

import threading
from contextlib import closing
from itertools import count, islice

import pytest

from tta_methods.runtime.prefetch import prefetch_in_thread


@pytest.mark.parametrize("length", [0, 1, 4, 50])
def test_prefetch_in_thread_yields_items_in_order_before_error(length):
    def items():
        yield from range(length)
        raise ValueError("damaged")

    assert list(prefetch_in_thread((item for item in range(length)), 4)) == list(range(length))
    seen = []
    with pytest.raises(ValueError, match="damaged"):
        for item in prefetch_in_thread(items(), 4):
            seen.append(item)
    assert seen == list(range(length))


def test_prefetch_in_thread_closes_source_on_early_exit():
    numbers, threads = count(), set(threading.enumerate())
    source = (number for number in numbers)
    with closing(prefetch_in_thread(source, 4)) as items:
        assert list(islice(items, 3)) == [0, 1, 2]
    assert next(numbers) <= 3 + 4 and next(source, None) is None
    assert set(threading.enumerate()) <= threads
