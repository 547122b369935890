from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from slidelake.workflows.embed.slide_queue import MOST_CRASHES, SlideQueue


@given(st.integers(1, 30), st.integers(1, 4), st.sets(st.integers(0, 29), max_size=5), st.randoms())
def test_exactly_the_slides_that_crash_are_given_up(slides, workers, fatal, chance):
    queue, finished, given_up, crashes = SlideQueue(range(slides)), [], [], Counter()
    held = {worker: [] for worker in range(workers)}
    while len(queue):
        worker = chance.randrange(workers)
        for _ in range(chance.randint(1, 3)):
            if (task := queue.take(worker)) is not None:
                held[worker].append(task)
        if culprits := fatal.intersection(held[worker]):
            crashes.update(culprits)
            given_up += queue.lose(worker)
            held[worker] = []
        elif held[worker]:
            finished.append(held[worker].pop(0))
            queue.finish(worker, finished[-1])
    assert sorted(given_up) == sorted(fatal & set(range(slides)))
    assert sorted(finished + given_up) == list(range(slides))
    assert set(crashes.values()) <= {MOST_CRASHES}


def test_a_suspect_is_tried_alone():
    queue = SlideQueue(range(5))
    assert [queue.take("lost"), queue.take("lost"), queue.take("busy")] == [0, 1, 2]
    assert queue.lose("lost") == []
    assert [queue.take("busy"), queue.take("new"), queue.take("new")] == [None, 0, None]


def test_the_last_slides_are_left_to_idle_workers():
    queue = SlideQueue(range(3))
    assert [queue.take("first", idle=3), queue.take("first", idle=2), queue.take("second", idle=2)] == [0, None, 1]
