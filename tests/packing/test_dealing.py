import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from verl_ext.packing.dealing import Row, deal_windows, load, split_by_tokens, work
from verl_ext.packing.tree import PrefixTree, tree_order


def groups(*responses, prompt=100):
    """A length of 0 stands for a row that is not trained."""
    return [
        Row(group, (group, n), prompt, prompt + length, length > 0)
        for group, lengths in enumerate(responses)
        for n, length in enumerate(lengths)
    ]


def trained_groups(rows, ranks):
    hands = deal_windows(rows, len(rows), ranks)
    return sorted(sorted(rows[n].group for n in hand if rows[n].trained) for hand in hands)


@given(
    st.lists(st.lists(st.integers(0, 300), min_size=3, max_size=3), min_size=8, max_size=8),
    st.sampled_from([1, 2, 3, 4, 12]),
)
def test_each_window_keeps_its_rows_and_each_rank_gets_equally_many(responses, ranks):
    dealt, seats = deal_windows(groups(*responses), 12, ranks), 12 // ranks
    assert [len(hand) for hand in dealt] == [2 * seats] * ranks
    for window in range(2):
        rows = [row for hand in dealt for row in hand[window * seats : (window + 1) * seats]]
        assert sorted(rows) == list(range(window * 12, window * 12 + 12))


def test_groups_stay_whole_and_the_dearest_goes_with_the_cheapest():
    assert trained_groups(groups([40] * 2, [30] * 2, [20] * 2, [10] * 2), 2) == [[0, 0, 3, 3], [1, 1, 2, 2]]


def test_groups_are_split_where_that_shortens_the_step_by_more_than_it_adds():
    assert trained_groups(groups([1000] * 4, [10] * 4), 2) == [[0, 0, 1, 1]] * 2
    assert trained_groups(groups([20] * 4, [10] * 4), 2) == [[0] * 4, [1] * 4]


def test_rows_that_are_not_trained_only_fill_the_seats():
    assert trained_groups(groups([1000] * 4, [0] * 4), 2) == [[0, 0]] * 2
    assert trained_groups(groups([5] * 4, [0] * 4), 2) == [[], [0] * 4]


def test_a_load_has_a_prompt_once_and_a_trajectory_once():
    turns = [Row("g", name, 10 + 5 * n, 13 + 5 * n) for name in "ab" for n in range(3)]
    assert load([*turns, Row("h", "c", 7, 9), Row("i", "d", 7, 9, False)], float) == 10 + 2 * 13 + 9
    assert work(24576) == 2 * 24576


def test_a_trajectorys_turns_stay_together():
    turns = [Row("g", name, 1 + 100 * n, 101 + 100 * n) for name in "ab" for n in range(3)]
    assert deal_windows(turns, 6, 2) == [[0, 1, 2], [3, 4, 5]]


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=10), max_size=20), st.integers(10, 30))
def test_micro_batches_hold_every_row_within_the_budget(rows, budget):
    sequences = list(map(torch.tensor, rows))
    batches = split_by_tokens(tree_order(sequences, True), list(map(len, rows)), budget)
    assert sorted(row for batch in batches for row in batch) == list(range(len(rows)))
    for batch in batches:
        assert len(PrefixTree([sequences[row] for row in batch], True).tokens) <= budget


@pytest.mark.parametrize(("budget", "batches"), [(7, [[0, 2], [3], [1]]), (14, [[0, 2, 3, 1]])])
def test_a_micro_batch_is_filled_to_the_budget_and_pays_for_a_prompt_once(budget, batches):
    assert split_by_tokens([(0, 0), (2, 3), (3, 3), (1, 0)], [5] * 4, budget) == batches
