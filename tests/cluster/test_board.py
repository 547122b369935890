from hypothesis import given
from hypothesis import strategies as st

from slidelake.cluster.board import WAIT, Board, Ticket


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(1, 100), st.booleans()), max_size=20), st.integers(1, 4))
def test_each_ticket_goes_out_once_and_no_fit_before_the_clustering_is_done(described, workers):
    tickets = [Ticket(number, *it) for number, it in enumerate(described)]
    board, held, done = Board(tickets), dict.fromkeys(range(workers)), []
    while held:
        for worker, last in list(held.items()):
            done += [last] * (last is not None)
            if (number := board.take(worker)) is None:
                del held[worker]
                continue
            held[worker] = None if number == WAIT else number
            if number != WAIT and not tickets[number].first:
                assert {it.number for it in tickets if it.first} <= set(done)
    assert sorted(done) == list(range(len(tickets)))


def test_a_worker_keeps_to_its_extractor_longest_first_and_then_helps_with_another():
    board = Board([Ticket(0, 0, 1), Ticket(1, 0, 9), Ticket(2, 1, 5), Ticket(3, 1, 4)])
    assert [board.take(0) for _ in range(5)] == [1, 0, 2, 3, None]


def test_workers_spread_over_the_extractors():
    board = Board([Ticket(number, number // 3, 1) for number in range(6)])
    assert {board.take(worker) // 3 for worker in range(2)} == {0, 1}
