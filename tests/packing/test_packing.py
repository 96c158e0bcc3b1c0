"""The packed forward pass against plain `transformers`, for each model type that the savings allow."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from verl_ext.integration.config.savings import PACKABLE_MODELS
from verl_ext.integration.engine.fsdp import PACKED_ATTENTION
from verl_ext.packing.dealing import deal_windows, split_by_tokens
from verl_ext.packing.layout import Packing
from verl_ext.packing.projection import token_log_probs

SIZES = {"vocab_size": 20, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": None,
    "initializer_range": 0.2,
}
SIZES |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROWS = [
    ([3, 4, 5], [6, 7, 8, 9]),
    ([10], [11]),
    ([3, 4, 5], [12, 13]),
    ([3, 4, 6, 7, 8], [9, 9, 9]),
    ([10], [4, 5]),
]


@pytest.mark.parametrize("model_type", PACKABLE_MODELS)
@pytest.mark.parametrize(
    ("share", "attention"), [(True, PACKED_ATTENTION), (False, PACKED_ATTENTION), (False, "sdpa")]
)
@pytest.mark.parametrize(
    "rows", [ROWS, ROWS[1:2], [*ROWS, ([5] * 140, [6, 7] * 70)]], ids=["ragged", "one token", "one long row"]
)
def test_packed_log_probabilities_and_gradient(model_type, share, attention, rows):
    """With the model's own attention, rows are told apart by their positions alone, as flash-attn does."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES))
    expected = torch.cat(
        [
            model(torch.tensor([prompt + response]))
            .logits[0, len(prompt) - 1 : -1]
            .log_softmax(-1)[range(len(response)), response]
            for prompt, response in rows
        ]
    )
    packing = Packing(
        *([torch.tensor(side) for side in sides] for sides in zip(*rows, strict=True)), share, "cpu"
    )
    model.config._attn_implementation = attention
    extra = {"packing": packing} if attention == PACKED_ATTENTION else {}
    hidden = model.model(packing.input_ids, position_ids=packing.position_ids, use_cache=False, **extra)[0]
    actual = token_log_probs(hidden[0, packing.predicting], model.lm_head.weight, packing.labels, 1.0, False)[
        0
    ]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(x.square().sum(), list(model.parameters())) for x in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_projection_over_several_chunks_matches_autograd():
    torch.manual_seed(0)
    hidden, weight = torch.randn(700, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    labels, upstream = torch.randint(11, (700,)), torch.randn(2, 700)
    distribution = torch.distributions.Categorical(logits=hidden @ weight.T / 0.7)
    expected = torch.stack([distribution.log_prob(labels), distribution.entropy()])
    actual = token_log_probs(hidden, weight, labels, 0.7, True)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(x, (hidden, weight), upstream) for x in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@given(
    st.lists(st.tuples(st.integers(1, 50), st.booleans()), min_size=24, max_size=24),
    st.sampled_from([1, 2, 3, 4]),
)
def test_windows_keep_their_rows_and_ranks_their_balance(rows, ranks):
    lengths, trained = zip(*rows, strict=True)
    dealt = deal_windows(lengths, trained, 12, ranks)
    share = 12 // ranks
    for window in range(2):
        parts = [rows[window * share : (window + 1) * share] for rows in dealt]
        assert sorted(row for part in parts for row in part) == list(range(window * 12, window * 12 + 12))
        counts = [sum(trained[row] for row in part) for part in parts]
        assert max(counts) - min(counts) <= 1


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 6)), max_size=20), st.integers(10, 30))
def test_micro_batches_hold_every_row_within_the_budget(rows, budget):
    prompts, responses = [prompt for prompt, _ in rows], [response for _, response in rows]
    batches = split_by_tokens(prompts, prompts, responses, budget)
    assert sorted(row for batch in batches for row in batch) == list(range(len(rows)))
    for batch in batches:
        assert sum({prompts[row] for row in batch}) + sum(responses[row] for row in batch) <= budget


def test_trained_rows_are_dealt_first_and_longest_first_back_and_forth():
    assert deal_windows([5, 9, 7, 1, 3, 8], [1, 0, 1, 1, 1, 0], 6, 2) == [[1, 2, 3], [0, 4, 5]]


@pytest.mark.parametrize(("budget", "batches"), [(7, [[0, 2], [3], [1]]), (14, [[0, 2, 3, 1]])])
def test_a_micro_batch_is_filled_to_the_budget_and_pays_for_a_prompt_once(budget, batches):
    assert split_by_tokens("abaa", [3] * 4, [2] * 4, budget) == batches


@pytest.mark.parametrize(("share", "tokens"), [(True, 9 + 7), (False, 13 + 7)])
def test_a_shared_prompt_and_all_but_a_responses_last_token_pass_once(share, tokens):
    sides = ([torch.tensor(side) for side in sides] for sides in zip(*ROWS, strict=True))
    assert Packing(*sides, share, "cpu").input_ids.shape == (1, tokens)


@pytest.mark.parametrize(
    ("lengths", "calls"), [((128, 1), 1), ((129, 1), 2), ((200, 100), 1), ((201, 100), 2)]
)
def test_padding_at_most_doubles_a_long_span(monkeypatch, lengths, calls):
    attention = Mock(wraps=torch.nn.functional.scaled_dot_product_attention)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    packing = Packing([torch.arange(length) for length in lengths], [torch.arange(1)] * 2, True, "cpu")
    states = torch.ones(1, 1, sum(lengths), 2, dtype=torch.bfloat16)
    torch.testing.assert_close(packing.attend(states, states, states, 1), states.transpose(1, 2))
    assert attention.call_count == calls
