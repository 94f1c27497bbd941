"""Train with TRL's GRPOTrainer under one setting, and write each step's end time and tokens.

Usage: trl_peer.py JOB SETTING SECONDS OUT_FILE, the first three as JSON
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from reward import score
from shapes import timed_enough
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Steps(TrainerCallback):
    def __init__(self, seconds):
        self.seconds, self.steps = seconds, []

    def on_train_begin(self, *_, **__):
        self.began = time.time()

    def reward(self, completions, completion_ids, **_):
        self.generated, self.tokens = time.time(), sum(map(len, completion_ids))
        return [score(completion[0]["content"]) for completion in completions]

    def on_step_end(self, args, state, control, **_):
        now = time.time()
        phases = {"generating": self.generated - self.began, "training": now - self.generated}
        self.steps.append({"time": now, "response_tokens": self.tokens, **phases})
        self.began = now
        control.should_training_stop = not self.seconds or timed_enough(self.steps, self.seconds)


def main():
    job, setting, seconds = map(json.loads, sys.argv[1:4])
    group = job["batch"]["responses_per_prompt"]
    responses = job["batch"]["prompts"] * group
    lines = Path(job["data"]["train"]).read_text().splitlines()
    prompts = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
    bf16 = job["precision"] == "bf16"
    steps = Steps(seconds)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "bfloat16" if bf16 else "float32"},
            bf16=bf16,
            use_cpu=not torch.cuda.is_available(),
            num_generations=group,
            max_completion_length=job["generation"]["max_new_tokens"],
            gradient_accumulation_steps=responses // setting["per_device_train_batch_size"],
            learning_rate=job["optimizer"]["lr"],
            max_steps=job["steps"],
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{"gradient_checkpointing": False, **setting},
        )
        GRPOTrainer(
            job["model"],
            reward_funcs=steps.reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            callbacks=[steps],
        ).train()
    Path(sys.argv[4]).write_text(json.dumps(steps.steps))


if __name__ == "__main__":
    main()
