"""The tokens that the actor's passes took in a step, beside those that stock verl's would have taken."""

from collections.abc import Mapping, Sequence

from omegaconf import DictConfig


class TokenTally:
    def __init__(self, config: DictConfig, window: int) -> None:
        self._window, self._epochs = window, config.actor_rollout_ref.actor.ppo_epochs
        self._scores = not (config.algorithm.rollout_correction or {}).get("bypass_mode")
        self._ours = self._stock = 0.0

    def add(self, lengths: Mapping[str, int], scored: Sequence[str], ranks: int, mean: float | None) -> None:
        """`mean` is the engine's count for a rank and an update. Without one, it trained on every token."""
        training = self._epochs * (total := sum(lengths.values()))
        self._stock += training + self._scores * total
        if mean is None:
            self._ours += training + self._scores * sum(lengths[key] for key in scored)
        else:
            self._ours += mean * ranks * self._epochs * len(lengths) / self._window

    def share_of_updates(self, lengths: Mapping[str, int], ranks: int, mean: float) -> float:
        """The updates' tokens as a share of all rows'. `mean` is the count for a rank and an update."""
        return mean * ranks * len(lengths) / self._window / sum(lengths.values())

    def end_step(self) -> dict[str, float]:
        ours, stock, self._ours, self._stock = self._ours, self._stock, 0, 0
        return {"savings/token_frac": ours / stock} if stock else {}
