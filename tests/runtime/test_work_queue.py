from hypothesis import given
from hypothesis import strategies as st

from slidelake.workflows.study.work_queue import WAIT, WorkItem, WorkQueue


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(1, 100), st.booleans()), max_size=20), st.integers(1, 4))
def test_each_item_goes_out_once_and_no_fit_before_the_clustering_is_done(described, workers):
    items = [WorkItem(number, *fields) for number, fields in enumerate(described)]
    queue, held, done = WorkQueue(items), dict.fromkeys(range(workers)), []
    while held:
        for worker, last in list(held.items()):
            done += [last] * (last is not None)
            if (number := queue.take(worker)) is None:
                del held[worker]
                continue
            held[worker] = None if number == WAIT else number
            if number != WAIT and not items[number].first:
                assert {item.number for item in items if item.first} <= set(done)
    assert sorted(done) == list(range(len(items)))


def test_a_worker_keeps_to_its_extractor_longest_first_and_then_helps_with_another():
    queue = WorkQueue([WorkItem(0, 0, 1), WorkItem(1, 0, 9), WorkItem(2, 1, 5), WorkItem(3, 1, 4)])
    assert [queue.take(0) for _ in range(5)] == [1, 0, 2, 3, None]


def test_workers_spread_over_the_extractors():
    queue = WorkQueue([WorkItem(number, number // 3, 1) for number in range(6)])
    assert {queue.take(worker) // 3 for worker in range(2)} == {0, 1}
