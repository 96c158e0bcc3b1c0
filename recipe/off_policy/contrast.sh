#!/usr/bin/env bash
# The four arms' gradients on the first rollout of the CPU study's first seed. It follows grpo_wide, from which
# grpo differs by its bounds alone, and gmpo by its mean alone.
#
#   [SETTING=harsh] bash contrast.sh --out DIR [--dry-run] [any verl override]…
set -euo pipefail

here="$(dirname "$(realpath "${BASH_SOURCE[0]}")")"
# shellcheck source=examples/env.sh
source "$here/../../examples/env.sh"
ensure_installed

actor=actor_rollout_ref.actor
case "${SETTING:-mild}" in
mild) updates=("$actor.ppo_mini_batch_size=2" "$actor.optim.lr=5e-6") ;;
harsh) updates=("$actor.ppo_mini_batch_size=1" "$actor.optim.lr=4e-5") ;;
*)
    echo "error: SETTING is mild or harsh." >&2
    exit 2
    ;;
esac

DEVICE=cpu exec python -m verl_ext contrast grpo@wide grpo gmpo cispo \
    "grpo@wide:$actor.clip_ratio_low=0.32968" "grpo@wide:$actor.clip_ratio_high=0.49182" \
    seed=10 verl_ext.dtype=float32 data.train_batch_size=16 actor_rollout_ref.rollout.n=4 algorithm.leave_one_out=true \
    "$actor.use_kl_loss=false" "$actor.kl_loss_coef=0.0" "$actor.loss_agg_mode=seq-mean-token-mean" \
    "$actor.optim.weight_decay=0.01" "$actor.optim.clip_grad=1.0" data.val_max_samples=100 "${updates[@]}" "$@"
