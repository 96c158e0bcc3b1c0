"""A run's weights, read from its checkpoint."""

import torch
from safetensors.torch import load_file


def flat(weights):
    return torch.cat([weights[name].float().flatten() for name in sorted(weights)])


def initial_weights(tiny):
    return flat(load_file(tiny.model / "model.safetensors"))


def final_weights(run):
    """FSDP2 shards every tensor by rows."""
    checkpoint = run.folder / "checkpoints" / f"global_step_{run.steps[-1]}" / "actor"
    shards = [
        torch.load(file, weights_only=False) for file in sorted(checkpoint.glob("model_world_size_*.pt"))
    ]
    return flat({name: torch.cat([shard[name].to_local() for shard in shards]) for name in shards[0]})
