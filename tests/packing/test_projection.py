import torch

from verl_ext.packing.projection import token_log_probs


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
