"""How well a job learns under each choice of settings, and how soon it starts."""

import argparse
import itertools
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import fmean

from shapes import COMMAND

from areal_hex.spec.run import RunFolder


def first_token_time(run):
    lines = run.log("generator-0").read_text().splitlines()
    line = next(line for line in lines if line.endswith("first token"))
    return datetime.fromisoformat(line.removesuffix(" first token")).timestamp()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("choices", nargs="*", help="such as seed=0,1,2; every combination is run")
    parser.add_argument("--window", type=int, default=6, help="steps in each mean")
    options = parser.parse_args()
    choices = [
        [f"{key}={value}" for value in values.split(",")]
        for key, _, values in (choice.partition("=") for choice in options.choices)
    ]
    print("| Settings | Reward, first steps | Last | Held out | First token | Whole command |")
    for settings in itertools.product(*choices):
        with tempfile.TemporaryDirectory() as folder:
            run, began = RunFolder(Path(folder)), time.time()
            command = [COMMAND, "launch", options.job, "--run-dir", folder, "--json"]
            command += [f"--set={setting}" for setting in settings]
            subprocess.run(command, check=True, stdout=subprocess.PIPE)
            rewards, window = [step.reward_mean for step in run.steps()], options.window
            print(
                f"| {' '.join(settings)} "
                f"| {fmean(rewards[:window]):.2f} | {fmean(rewards[-window:]):.2f} "
                f"| {', '.join(f'{record.accuracy:.2f}' for record in run.evaluations())} "
                f"| {first_token_time(run) - began:.1f} s | {time.time() - began:.0f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
