import torch

from verl_ext import Tokens, objective


@objective("soft_clip", zero_without_advantage=True)
def soft_clip(tokens: Tokens, *, width: float = 0.2) -> torch.Tensor:
    """The ratio, squeezed smoothly into 1 ± width."""
    return -tokens.advantages * (1 + width * torch.tanh((tokens.ratio - 1) / width))
