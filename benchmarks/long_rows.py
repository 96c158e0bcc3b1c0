"""The savings at their worst: an update of two long responses, on a model that is mostly attention."""

import tempfile
from argparse import Namespace
from statistics import median
from typing import Any

import torch
from training_side import SAVINGS, Process
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from contender import Setup
from measuring import default_job, print_table, spread
from verl_ext.cpu.sampler import Completion
from workloads import Group

PROMPT, RESPONSE, VOCABULARY = 32, 4096, 64
SETUPS = {"off": Setup(frozenset(), token_budget=9000), "on": Setup(SAVINGS, token_budget=9000)}


def run(options: Namespace) -> tuple[dict[str, float], Any]:
    torch.manual_seed(0)
    prompt, *responses = (torch.randint(VOCABULARY, (n,)).tolist() for n in (PROMPT, RESPONSE, RESPONSE))
    groups = [Group(prompt, [Completion(tokens, [-4.0] * RESPONSE) for tokens in responses], [0.0, 1.0])]
    with tempfile.TemporaryDirectory() as model:
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes)).save_pretrained(model)
        AutoTokenizer.from_pretrained(default_job().actor_rollout_ref.model.path).save_pretrained(model)
        process = Process(fused=False, model=model)
        # The first round warms up.
        rounds = [
            {name: process.step(groups, setup, 1, trim=True) for name, setup in SETUPS.items()}
            for _ in range(options.repeats + 1)
        ][1:]
        process.close()
    seconds = {name: [one[name]["seconds"] for one in rounds] for name in SETUPS}
    rows = [[name, spread(seconds[name]), f"{rounds[0][name]['memory']:.1f}"] for name in SETUPS]
    print_table(f"An update of 2 × {RESPONSE:,} tokens: median (range)", ["savings", "s", "peak GB"], rows)
    return {"long_rows": median(seconds["off"]) / median(seconds["on"])}, rounds
