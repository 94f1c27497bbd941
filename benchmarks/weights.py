"""What weight updates cost in a real bf16 run whose generators sit behind a slow link.

The controller, the reward server and the trainer run in one network namespace, and the generators
in another. A rate-limited veth pair joins the two, and every byte on it counts, headers and prompts
too. Needs root, `ip` and `tc`.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from areal_hex.launcher.children import MODULES
from areal_hex.launcher.environment import CPU_TUNING
from areal_hex.launcher.prepare import MODEL_FILES, prepare
from areal_hex.planner.making import make_plan
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.job import Job
from areal_hex.spec.model import load_shape, model_folder
from areal_hex.spec.run import RunFolder, last_lines, write_record
from areal_hex.wire.addresses import INTERFACE_VARIABLE
from areal_hex.wire.sockets import Keys

NEAR, FAR = (f"hex-{side}-{os.getpid()}" for side in ("near", "far"))
VERIFIED = r"weights version (\d+) verified"


def shell(line):
    return subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def slow_link(mbit_per_s):
    with contextlib.ExitStack() as stack:
        for space in (NEAR, FAR):
            shell(f"ip netns add {space}")
            stack.callback(shell, f"ip netns delete {space}")
        shell(f"ip -n {NEAR} link add wire type veth peer name wire netns {FAR}")
        for number, space in enumerate((NEAR, FAR), 1):
            shell(f"ip -n {space} address add 192.0.2.{number}/24 dev wire")
            for interface in ("lo", "wire"):
                shell(f"ip -n {space} link set {interface} up")
            limit = f"tbf rate {mbit_per_s}mbit burst 128kb latency 200ms"
            shell(f"tc -n {space} qdisc add dev wire root {limit}")
        yield


def bytes_crossed():
    counts = json.loads(shell(f"ip -n {NEAR} -json -stats link show wire"))[0]["stats64"]
    return counts["rx"]["bytes"] + counts["tx"]["bytes"]


def new_run(options, run):
    rows = ({"prompt": f"To find {n} times {n + 7}, we first"} for n in range(2, 200))
    (prompts := run.path / "prompts.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    job = Job(
        model=options.model,
        data={"train": prompts, "max_prompt_tokens": 32, "chat_template": False},
        reward=f"{Path(__file__).with_name('reward.py')}:score",
        steps=1_000_000,
        batch={
            "prompts": 1,
            "responses_per_prompt": options.responses,
            "minibatches": options.minibatches,
        },
        generation={"max_new_tokens": options.tokens},
        optimizer={"lr": options.lr},
        max_staleness=1,
        checkpoint={"every_steps": 1_000_000},
        precision="bf16",
        placement={"stages": ["near"], "generator_pools": ["far"]},
    )
    pool = {"gpu": "a100-80", "device": "cpu", "gpus_per_node": 1}
    pool["engine"] = "sglang" if options.sglang else "embedded"
    cluster = Cluster(
        pools={"near": pool, "far": pool | {"nodes": options.generators}},
        between_pools_gb_per_s=options.mbit_per_s / 8000,
        services={"reward_workers": 1},
    )
    plan = make_plan(job, cluster, load_shape(options.model))
    replicas = [
        plan.generators[0].model_copy(update={"devices": (f"far/{node}/0",)})
        for node in range(options.generators)
    ]
    run.plan_file.write_text(plan.model_copy(update={"generators": tuple(replicas)}).to_json())
    model_folder(options.model, MODEL_FILES)
    write_record(run.info_file, prepare(run.plan, run, print))
    run.logs.mkdir()
    Keys.create(attempt := run.new_attempt(1))
    return attempt


@contextlib.contextmanager
def running(attempt, options):
    """The roles' processes, by their logs. Each ends when its standard input closes."""
    roles = [(NEAR, role, 0) for role in ("controller", "reward", "trainer")]
    environment = os.environ | CPU_TUNING | {INTERFACE_VARIABLE: "wire", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        processes = {}
        for space, role, index in roles + [
            (FAR, "generator", n) for n in range(options.generators)
        ]:
            log = attempt.run.log(f"{role}-{index}")
            python = (role == "generator" and options.sglang) or sys.executable
            command = [
                python,
                "-P",
                "-m",
                f"areal_hex.{MODULES[role]}",
                attempt.path,
                str(index),
            ]
            processes[log] = stack.enter_context(
                subprocess.Popen(
                    ["ip", "netns", "exec", space, *command],
                    env=environment | {"GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(attempt.path)},
                    stdin=subprocess.PIPE,
                    stdout=stack.enter_context(log.open("w")),
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            )
        yield processes


def wait_for(version, processes):
    """The bytes that have crossed once every generator has it."""
    logs = [log for log in processes if log.name.startswith("generator")]
    while not all(
        any(int(v) >= version for v in re.findall(VERIFIED, log.read_text())) for log in logs
    ):
        for log, process in processes.items():
            if process.poll() is not None:
                sys.exit("\n".join([f"{log.stem} ended:", *last_lines(log, 20)]))
        time.sleep(0.1)
    return bytes_crossed()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--generators", type=int, default=1)
    parser.add_argument("--sglang", metavar="PYTHON", help="generate with SGLang, on this Python")
    parser.add_argument("--mbit-per-s", type=int, default=200)
    parser.add_argument("--updates", type=int, default=8)
    parser.add_argument("--responses", type=int, default=4, help="a step, to one prompt")
    parser.add_argument("--tokens", type=int, default=8, help="a response")
    parser.add_argument("--minibatches", type=int, default=1, help="Adam's updates a step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, slow_link(options.mbit_per_s):
        attempt = new_run(options, run := RunFolder(Path(folder)))
        whole = 2 * run.plan.shape.parameters
        crossing = whole * 8e-6 / options.mbit_per_s
        print(f"a whole copy is {whole / 1e6:.0f} MB, which takes {crossing:.1f} s on this link")
        with running(attempt, options) as processes:
            counts = [0]
            for version in range(options.updates + 1):
                counts.append(wait_for(version, processes))
                print(f"version {version}: {(counts[-1] - counts[-2]) / 1e6:7.3f} MB", flush=True)
        size = (counts[-1] - counts[1]) / options.updates
        taken = re.findall(r"verified \((\d+) bytes", run.log("generator-0").read_text())
        changes = fmean(map(int, taken[1 : options.updates + 1]))
        if not all(record.grad_norm for record in run.steps()):
            sys.exit("a step had no gradient, so its update says nothing; raise --tokens")
        ends = [record.time for record in run.steps()]
        step = (ends[-1] - ends[0]) / (len(ends) - 1)
        timings = [t for t in attempt.timings() if getattr(t, "version", 0)]
        pause = fmean(timing.swap_seconds for timing in timings)
        lag = fmean(timing.update_seconds - timing.swap_seconds for timing in timings)
        hold = median(map(float, re.findall(r"copied in (\S+)", run.log("trainer-0").read_text())))
    print(f"an update           {size / 1e6:7.3f} MB, {size / whole:.2%} of a copy")
    print(f"its changes alone   {changes / 1e6:7.3f} MB")
    print(f"a step              {step:7.2f} s")
    for what, seconds in (
        ("generation stands", pause),
        ("the trainer is held", hold),
        ("staging takes", lag),
    ):
        print(f"{what:19} {1000 * seconds:7.1f} ms, {seconds / step:.3%} of a step")


if __name__ == "__main__":
    main()
