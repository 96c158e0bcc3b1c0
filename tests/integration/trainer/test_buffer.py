"""verl's asynchronous buffer, under prompts that end in a random order."""

import random
from itertools import count

import pytest
from verl.trainer.ppo.v1.replay_buffer import ReplayBufferAsync

from verl_ext.integration.trainer.buffer import keep_in_order

BATCH, WINDOW = 8, 4


def oldest_trained(lag, seed, adapt):
    buffer, chance, uids = (
        ReplayBufferAsync("separate_async", {}, lag + 1, "wait", {}),
        random.Random(seed),
        count(),
    )
    adapt(buffer)
    born, running, ended = buffer.prompt_global_steps["train"], buffer.running_keys["train"], set()
    oldest = 0
    for step in range(1, 30):
        new = [f"{next(uids):04d}" for _ in range(BATCH * (lag + 1 if step == 1 else 1))]
        born |= dict.fromkeys(new, step)
        running.update(new)
        for _ in range(BATCH // WINDOW):
            while not buffer._has_enough_samples(step, "train", WINDOW, ended):
                ended.add(uid := chance.choice(sorted(running)))
                running.remove(uid)
            for uid in buffer._select_prompt_uids("train", sorted(ended), WINDOW)[0]:
                ended.remove(uid)
                oldest = max(oldest, step - born.pop(uid))
    return oldest


@pytest.mark.parametrize("lag", [1, 2, 4])
def test_no_prompt_waits_longer_than_the_lag_where_verls_own_rule_lets_it(lag):
    assert {oldest_trained(lag, seed, keep_in_order) for seed in range(20)} == {lag}
    assert (max(oldest_trained(lag, seed, id) for seed in range(20)) > lag) == (lag > 1)
