"""A run's weights, read from its checkpoint or exported."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from verl_ext.rewards.graders import numeric_reward

ACCURACY = "val-core/colours/acc/mean@1"


def flat(weights):
    return torch.cat([weights[name].float().flatten() for name in sorted(weights)])


def initial_weights(tiny):
    return flat(load_file(tiny.model / "model.safetensors"))


def final_weights(run):
    return weights_at(run, run.steps[-1])


def weights_at(run, step):
    """FSDP2 shards every tensor by rows."""
    checkpoint = run.folder / "checkpoints" / f"global_step_{step}" / "actor"
    shards = [
        torch.load(file, weights_only=False) for file in sorted(checkpoint.glob("model_world_size_*.pt"))
    ]
    return flat({name: torch.cat([shard[name].to_local() for shard in shards]) for name in shards[0]})


def assert_export_scores_the_same(run, tiny, target):
    subprocess.run([sys.executable, "-m", "verl_ext", "export", run.folder, "--out", target], check=True)
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(target)
    scores = []
    for row in map(json.loads, (tiny.task / "val.jsonl").read_text().splitlines()):
        prompt = tokenizer.apply_chat_template(
            row["prompt"], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        response = model.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
        scores.append(numeric_reward(tokenizer.decode(response), row["reward_model"]["ground_truth"])["acc"])
    first, last = (run.records[place]["data"][ACCURACY] for place in (0, -1))
    assert sum(scores) / len(scores) == pytest.approx(last)
    assert last > first + 0.4
