"""Batched sampling from a `transformers` model, with a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, TopKLogitsWarper, TopPLogitsWarper

from verl_ext.cpu.cache import make_room

_BLOCK = 256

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
    """Complete requests that share their `sampling`. Each draws from its own seed.

    With `share_prompts`, requests whose tokens are equal so far share a lane: one row of the model's batch.
    """
    sampling = requests[0].sampling
    completions = [Completion() for _ in requests]
    draws = [
        torch.rand(r.max_tokens, generator=torch.Generator().manual_seed(r.seed)).tolist() for r in requests
    ]
    prompts = [request.prompt for request in requests]
    places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
    lanes = torch.tensor([places[prompt] for prompt in prompts] if share_prompts else range(len(prompts)))
    logits, cache, mask = _prefill_shared(model, list(places)) if share_prompts else _prefill(model, prompts)
    make_room(cache, len(requests))
    running = list(range(len(requests)))
    for step in range(max(request.max_tokens for request in requests)):
        tokens, log_probs = _choose(
            logits, lanes, sampling, torch.tensor([draws[row][step] for row in running])
        )
        going_on = []
        chosen = zip(running, tokens.tolist(), log_probs.tolist(), strict=True)
        for place, (row, token, log_prob) in enumerate(chosen):
            completions[row].tokens.append(token)
            completions[row].log_probs.append(log_prob)
            if token not in sampling.stop_tokens and step + 1 < requests[row].max_tokens:
                going_on.append(place)
        if not going_on:
            break
        running = [running[place] for place in going_on]
        lanes, parents, tokens = _branch(lanes[going_on].tolist(), tokens[going_on].tolist())
        if not parents.equal(torch.arange(len(mask))):
            cache.reorder_cache(parents)
            mask = mask[parents]
        logits, cache, mask = _advance(model, tokens[:, None], torch.ones_like(mask[:, :1]), cache, mask)
    return completions


def _branch(lanes: list[int], tokens: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's new lane, and each new lane's parent and token. Most stay in their parent's place."""
    rows = list(zip(lanes, tokens, strict=True))
    distinct = list(dict.fromkeys(rows))
    staying = {lane: (lane, token) for lane, token in distinct if lane < len(distinct)}
    moving = (branch for branch in distinct if staying.get(branch[0]) != branch)
    places = {staying.get(lane) or next(moving): lane for lane in range(len(distinct))}
    parents, next_tokens = torch.tensor(list(places)).T
    return torch.tensor([places[row] for row in rows]), parents, next_tokens


def _prefill_shared(model: Any, prompts: Sequence[Prompt]) -> State:
    """Run what all prompts begin with once, and then the rest of each."""
    cache, shared = None, _shared_start(model, prompts)
    if shared:
        cache = _prefill(model, [prompts[0][:shared]])[1]
        cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long))
    return _prefill(model, prompts, cache, shared)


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


def _choose(logits: Tensor, lanes: Tensor, sampling: Sampling, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's next token, by inverting its lane's distribution at its draw, and its log-probability."""
    if sampling.temperature == 0:
        log_probs, tokens = logits.log_softmax(-1).max(-1)
        return tokens[lanes], log_probs[lanes]
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if sampling.top_k > 0:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    probs = logits.softmax(-1)
    # First the block and then the token in it, because a running sum over all words is slow.
    blocks = F.pad(probs, (0, -probs.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK))
    if not (masses := blocks.sum(-1)).isfinite().all():
        raise FloatingPointError("The model's logits are not finite. Lower the learning rate.")
    block, rest = _invert(masses[lanes], 1 - draws)
    tokens = block * _BLOCK + _invert(blocks[lanes, block], rest)[0]
    return tokens, probs[lanes, tokens].log()


def _invert(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row reaches its share of its total, and how far into that place's own mass.

    Shares lie in (0, 1], so they never land on a mass of 0.
    """
    edges = F.pad(masses.double().cumsum(-1), (1, 0))
    targets = shares[:, None] * edges[:, -1:]
    ends = torch.searchsorted(edges, targets)
    low, high = edges.gather(-1, ends - 1), edges.gather(-1, ends)
    return ends[:, 0] - 1, ((targets - low) / (high - low))[:, 0]
