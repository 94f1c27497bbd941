"""The planner's time, its distance from the bound, and how it compares with other searches."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from areal_hex.planner.making import make_plan
from areal_hex.spec.errors import InputError

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from exhaustive import every_plan, random_problem

COMMAND = Path(sys.executable).with_name("areal-hex")
LARGE = {
    "pools": {
        gpu: {
            "gpu": gpu,
            "nodes": nodes,
            "gpus_per_node": size,
            "usd_per_gpu_hour": usd,
            "network_gb_per_s": network,
        }
        for gpu, nodes, size, usd, network in (
            ("h100", 96, 8, 2.5, 50),
            ("h200", 64, 8, 3.2, 50),
            ("h20", 160, 8, 1.2, 25),
            ("a100-80", 96, 8, 1.4, 25),
            ("l40s", 192, 4, 0.9, 3),
        )
    },
    "between_pools_gb_per_s": 10,
    "services": {"reward_workers": 128},
}


def _whole_process(*arguments):
    process = subprocess.Popen([COMMAND, "plan", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, {usage.ru_maxrss / 1024:.0f} MB"


def speed(_):
    with tempfile.TemporaryDirectory() as folder:
        (large := Path(folder) / "large.yaml").write_text(json.dumps(LARGE))
        for name, cluster in (("56 GPUs", "paper"), ("4,096 GPUs", large)):
            for size in ("1.5b", "7b", "14b"):
                given = (f"r1-distill-{size}", "--cluster", cluster)
                alone, explained = _whole_process(*given, "--json"), _whole_process(*given)
                print(f"{name}, {size}: {alone}; with alternatives {explained}", flush=True)


def _spread(values, form):
    median, high, most = np.percentile(values, [50, 90, 100])
    return f"median {median:{form}}, 90th percentile {high:{form}}, most {most:{form}}"


def _plannable(count, fewest_gpus, most_gpus):
    seed = 1000  # the tests have the first ones
    while count:
        problem, began = (
            random_problem(seed := seed + 1, fewest_gpus, most_gpus),
            time.process_time(),
        )
        try:
            plan = make_plan(*problem)
        except InputError:
            continue
        count -= 1
        yield problem, plan.predicted, time.process_time() - began


def bound(count):
    """And the published method, on the same clusters of 16 to 96 GPUs."""
    gaps, seconds, gains, prices = [], [], [], []
    for problem, ours, took in _plannable(count, 16, 96):
        gaps.append(ours.upper_bound_tokens_per_s / ours.tokens_per_s - 1)
        seconds.append(took)
        try:
            theirs = make_plan(*problem, method="paper").predicted
        except InputError:
            continue
        gains.append(ours.tokens_per_s / theirs.tokens_per_s)
        prices.append(theirs.usd_per_million_tokens / ours.usd_per_million_tokens)
    print(f"distance from the bound: {_spread(gaps, '.2%')}; {sum(g > 0.02 for g in gaps)} over 2%")
    print(f"seconds of search: {_spread(seconds, '.1f')}")
    print(f"the published method planned {len(gains)} of {count}")
    print(f"speed over it: least {min(gains):.4f}, {_spread(gains, '.2f')}")
    print(f"tokens a dollar over it: least {min(prices):.2f}, {_spread(prices, '.2f')}")


def exhaustive(count):
    equal, below, gaps = 0, 0, []
    for problem, ours, _ in _plannable(count, 2, 6):
        best = max(every_plan(*problem))[0]
        equal += abs(ours.tokens_per_s / best - 1) < 1e-4
        below += best <= ours.upper_bound_tokens_per_s
        gaps.append(ours.upper_bound_tokens_per_s / ours.tokens_per_s - 1)
    print(f"of {count}, {equal} equal exhaustive search, which is below the bound in {below}")
    print(f"distance from the bound: {_spread(gaps, '.2%')}")


def main():
    suites = {suite.__name__: suite for suite in (speed, bound, exhaustive)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=suites, help="default: all")
    parser.add_argument("--count", type=int, default=100, help="random clusters")
    options = parser.parse_args()
    for name in options.suite or suites:
        suites[name](options.count)


if __name__ == "__main__":
    main()
