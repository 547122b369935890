import itertools
import threading

import pytest

from slidelake._util.iteration import ahead


def test_items_come_in_order_and_then_the_error():
    items = ahead((1 // (3 - number) for number in range(5)), depth=2)
    assert list(itertools.islice(items, 3)) == [0, 0, 1]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_the_thread_keeps_within_its_depth_and_ends_when_abandoned():
    counter, before = itertools.count(), set(threading.enumerate())
    items = ahead(counter, depth=2)
    next(items)
    (thread,) = set(threading.enumerate()) - before
    thread.join(0.05)
    items.close()
    thread.join(10)
    assert not thread.is_alive()
    assert next(counter) <= 5
