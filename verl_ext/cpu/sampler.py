"""Batched sampling from a `transformers` model, with a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, TopKLogitsWarper, TopPLogitsWarper

Prompt = tuple[int, ...]
# The last logits, the cache, and the attention mask so far.
State = tuple[Tensor, Any, Tensor]


@dataclass(frozen=True, order=True)
class Sampling:
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = -1
    top_p: float = 1.0
    stop_tokens: tuple[int, ...] = ()


@dataclass(frozen=True, order=True)
class Request:
    sampling: Sampling
    prompt: Prompt
    seed: int
    max_tokens: int


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)
    """A stop token is included."""
    log_probs: list[float] = field(default_factory=list)
    """Under the distribution that was sampled: after temperature, top-k and top-p."""


@torch.inference_mode()
def generate(model: Any, requests: Sequence[Request], share_prompts: bool = True) -> list[Completion]:
    """Complete requests that share their `sampling`. Each draws from its own seed."""
    sampling = requests[0].sampling
    completions = [Completion() for _ in requests]
    draws = [
        torch.rand(r.max_tokens, generator=torch.Generator().manual_seed(r.seed)).tolist() for r in requests
    ]
    prompts = [request.prompt for request in requests]
    logits, cache, mask = (_prefill_shared if share_prompts else _prefill)(model, prompts)
    running = list(range(len(requests)))
    for step in range(max(request.max_tokens for request in requests)):
        tokens, log_probs = _choose(logits, sampling, torch.tensor([draws[row][step] for row in running]))
        going_on = []
        chosen = zip(running, tokens.tolist(), log_probs.tolist(), strict=True)
        for place, (row, token, log_prob) in enumerate(chosen):
            completions[row].tokens.append(token)
            completions[row].log_probs.append(log_prob)
            if token not in sampling.stop_tokens and step + 1 < requests[row].max_tokens:
                going_on.append(place)
        if not going_on:
            break
        if len(going_on) < len(running):
            running = [running[place] for place in going_on]
            kept = torch.tensor(going_on)
            cache.reorder_cache(kept)
            tokens, mask = tokens[kept], mask[kept]
        logits, cache, mask = _advance(model, tokens[:, None], torch.ones_like(mask[:, :1]), cache, mask)
    return completions


def _prefill_shared(model: Any, prompts: Sequence[Prompt]) -> State:
    """Run what all prompts begin with once, then the rest of each distinct one, and copy the caches out."""
    places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
    cache, shared = None, _shared_start(model, list(places))
    if shared:
        cache = _prefill(model, [prompts[0][:shared]])[1]
        cache.reorder_cache(torch.zeros(len(places), dtype=torch.long))
    logits, cache, mask = _prefill(model, list(places), cache, shared)
    rows = torch.tensor([places[prompt] for prompt in prompts])
    cache.reorder_cache(rows)
    return logits[rows], cache, mask[rows]


def _prefill(model: Any, prompts: Sequence[Prompt], cache: Any = None, cached: int = 0) -> State:
    """Run each prompt past its first `cached` tokens, padded on the left."""
    width = max(map(len, prompts))
    tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt[cached:] for prompt in prompts])
    present = torch.tensor([[0] * (width - len(prompt)) + [1] * (len(prompt) - cached) for prompt in prompts])
    return _advance(model, tokens, present, cache, present.new_ones(len(prompts), cached))


def _shared_start(model: Any, prompts: Sequence[Prompt]) -> int:
    """Padding then comes after the shared tokens, which a sliding window or a recurrent layer would feel."""
    if len(prompts) == 1 or set(map(type, DynamicCache(config=model.config).layers)) - {DynamicLayer}:
        return 0
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def _advance(model: Any, tokens: Tensor, present: Tensor, cache: Any, mask: Tensor) -> State:
    mask = torch.cat([mask, present], dim=1)
    positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
    inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
    output = model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
    return output.logits[:, -1].float(), output.past_key_values, mask


def _choose(logits: Tensor, sampling: Sampling, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's next token, by inverting its distribution at its draw, and that token's log-probability."""
    if sampling.temperature == 0:
        log_probs, tokens = logits.log_softmax(-1).max(-1)
        return tokens, log_probs
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if sampling.top_k > 0:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    probs = logits.softmax(-1)
    cumulative = probs.cumsum(-1)
    # A target in (0, total] never lands on a token of probability 0.
    tokens = torch.searchsorted(cumulative, (1 - draws[:, None]) * cumulative[:, -1:])
    if tokens.max() >= logits.shape[-1]:
        raise FloatingPointError("The model's logits are not finite. Lower the learning rate.")
    return tokens[:, 0], probs.gather(-1, tokens)[:, 0].log()
