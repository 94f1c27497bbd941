"""How well the quickstart learns with and without staleness, and how soon it starts."""

import argparse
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
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--max-staleness", type=int, nargs="+", default=[1, 0])
    options = parser.parse_args()
    print("| Seed | `max_staleness` | Reward, first 6 | Last 6 | First token | Whole command |")
    for seed in options.seeds:
        for bound in options.max_staleness:
            with tempfile.TemporaryDirectory() as folder:
                run, began = RunFolder(Path(folder)), time.time()
                command = [COMMAND, "launch", "quickstart", "--run-dir", folder]
                settings = ["--set", f"seed={seed}", "--set", f"max_staleness={bound}"]
                subprocess.run([*command, *settings, "--json"], check=True, stdout=subprocess.PIPE)
                rewards = [step.reward_mean for step in run.steps()]
                print(
                    f"| {seed} | {bound} | {fmean(rewards[:6]):.2f} | {fmean(rewards[-6:]):.2f} "
                    f"| {first_token_time(run) - began:.1f} s | {time.time() - began:.0f} s |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
