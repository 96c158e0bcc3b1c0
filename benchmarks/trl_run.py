"""The default job on TRL's GRPOTrainer. Writes a run folder's metrics.jsonl, so that it is read like ours."""

import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from measuring import default_job
from verl_ext.cpu.sampler import Request, Sampling, generate
from verl_ext.data.tasks import task_rows
from verl_ext.rewards.graders import numeric_reward
from verl_ext.runs.folder import RunFolder

JOB = default_job()
MODEL, ACTOR, ROLLOUT = (JOB.actor_rollout_ref[name] for name in ("model", "actor", "rollout"))
UPDATES = JOB.data.train_batch_size // ACTOR.ppo_mini_batch_size


class Recorder(TrainerCallback):
    """Times each rollout with its updates, and validates outside that time, as our runs do."""

    def __init__(self, folder: RunFolder, validate_every: int) -> None:
        self.folder, self.validate_every = folder, validate_every
        self.sampler = AutoModelForCausalLM.from_pretrained(
            MODEL.path, dtype=getattr(torch, ROLLOUT.dtype)
        ).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL.path)

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        start = time.perf_counter()
        self.folder.append_metrics(
            0, self._validate(model) | {"timing_s/testing": time.perf_counter() - start}
        )
        self.start = time.perf_counter()

    def on_step_end(self, _arguments: Any, state: Any, *_: Any, model: Any, **__: Any) -> None:
        step, within = divmod(state.global_step, UPDATES)
        if not within:
            data = {"timing_s/step": time.perf_counter() - self.start}
            self.folder.append_metrics(
                step, data | ({} if step % self.validate_every else self._validate(model))
            )
            self.start = time.perf_counter()

    def _validate(self, model: Any) -> dict[str, float]:
        self.sampler.load_state_dict(model.state_dict())
        rows, greedy = task_rows(JOB.data.val_files), Sampling(0, stop_tokens=(self.tokenizer.eos_token_id,))
        prompts = [
            self.tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True) for row in rows
        ]
        requests = [
            Request(greedy, tuple(prompt["input_ids"]), 0, JOB.data.max_response_length) for prompt in prompts
        ]
        texts = [self.tokenizer.decode(answer.tokens) for answer in generate(self.sampler, requests)]
        return {"val-core/largest/acc/mean@1": fmean(grade(texts, [row["reward_model"] for row in rows]))}


def grade(texts: list[str], truths: list[dict]) -> list[float]:
    return [
        numeric_reward(text, truth["ground_truth"])["score"]
        for text, truth in zip(texts, truths, strict=True)
    ]


def reward(completions: list[list[dict]], reward_model: list[dict], **_: Any) -> list[float]:
    return grade([completion[0]["content"] for completion in completions], reward_model)


def main(folder: Path, steps: int, validate_every: int) -> None:
    settings = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=ROLLOUT.dtype == "bfloat16",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=ACTOR.optim.lr,
        weight_decay=ACTOR.optim.weight_decay,
        lr_scheduler_type="constant",
        loss_type="grpo",
        beta=0.0,
        num_generations=ROLLOUT.n,
        max_completion_length=JOB.data.max_response_length,
        per_device_train_batch_size=ACTOR.ppo_mini_batch_size * ROLLOUT.n,
        steps_per_generation=UPDATES,
        max_steps=steps * UPDATES,
        seed=JOB.seed,
        report_to="none",
        save_strategy="no",
    )
    GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL.path, dtype=torch.float32),
        reward_funcs=reward,
        args=settings,
        train_dataset=Dataset.from_list(task_rows(JOB.data.train_files)),
        callbacks=[Recorder(RunFolder(folder), validate_every)],
    ).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
