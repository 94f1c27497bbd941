"""The jobs that the speed benchmarks run, and how a run of ours is timed."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from areal_hex.data import layouts
from areal_hex.data.formats import read_file
from areal_hex.spec.machine import this_machine

COMMAND = Path(sys.executable).with_name("areal-hex")
THINGS = ["apples", "books", "coins", "stamps", "marbles", "tickets", "pencils", "eggs"]
PROMPTS, QUESTIONS_IN_A_LONG_PROMPT = 500, 6


class Shape(NamedTuple):
    prompts: int
    responses: int
    tokens: int


SHAPES = {
    "gsm8k": Shape(4, 8, 128),
    "long-prompts": Shape(2, 8, 16),
    "long-tail": Shape(4, 8, 256),
}


def add_options(parser):
    parser.add_argument("--data", type=Path, help="JSON Lines with questions; default: made up")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scale", type=int, default=1, help="times as many prompts a step")
    parser.add_argument(
        "--seconds", type=float, default=180, help="time this long, and at least two steps"
    )


def _made_up_question(random):
    """About as long as one of GSM8K."""
    thing = random.choice(THINGS)
    facts = (
        f"On day {day} it {random.choice(['buys', 'sells'])} {random.randint(2, 40)} {thing}."
        for day in range(1, random.randint(3, 6))
    )
    stock = f"A shop has {random.randint(200, 900)} {thing}."
    return f"{stock} {' '.join(facts)} How many are left? Explain."


def _prompts(name, data):
    draw = random.Random(0)
    if name == "long-tail":  # most answers are one line, and some run on
        return [f"What is {draw.randint(10, 99)} + {draw.randint(10, 99)}?" for _ in range(PROMPTS)]
    if data:
        questions = [layouts.find(row, layouts.PROMPTS)[1] for _, row in read_file(data, ())]
    else:
        questions = [_made_up_question(draw) for _ in range(PROMPTS)]
    if name == "gsm8k":
        return questions
    return [
        "\n\n".join([*draw.sample(questions, QUESTIONS_IN_A_LONG_PROMPT), "Which is the hardest?"])
        for _ in range(PROMPTS)
    ]


def make_job(name, options, folder):
    shape, prompts = SHAPES[name], folder / f"{name}.jsonl"
    prompts.write_text(
        "".join(json.dumps({"prompt": text}) + "\n" for text in _prompts(name, options.data))
    )
    return {
        "model": options.model,
        "data": {"train": str(prompts)},
        "reward": f"{Path(__file__).with_name('reward.py')}:score",
        "steps": 1_000_000,  # so the generator works ahead in the last timed step as in any other
        "batch": {
            "prompts": shape.prompts * options.scale,
            "responses_per_prompt": shape.responses,
        },
        "generation": {"max_new_tokens": shape.tokens},
        "algorithm": {"advantages": "group"},
        "optimizer": {"lr": 1e-6},
        "max_staleness": 1,
        "checkpoint": {"every_steps": 1_000_000},
        "precision": "bf16" if this_machine().pools["local"].gpu.bf16 else "fp32",
    }


def timed_enough(steps, seconds):
    return len(steps) > 2 and steps[-1]["time"] - steps[0]["time"] >= seconds


def rate(steps):
    """The clock starts at the end of the first step."""
    tokens = sum(step["response_tokens"] for step in steps[1:])
    return tokens / (steps[-1]["time"] - steps[0]["time"])


def run_ours(job, seconds, *flags):
    """The lines of `metrics.jsonl` of a run that is stopped once it has been timed."""
    with tempfile.TemporaryDirectory() as folder:
        source, run, steps = Path(folder, "job.yaml"), Path(folder, "run"), []
        source.write_text(json.dumps(job))
        command = [COMMAND, "launch", source, "--run-dir", run, "--json", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launch:
            while not timed_enough(steps, seconds):
                if launch.poll() is not None:
                    sys.exit(f"areal-hex failed: {launch.stdout.read()}")
                time.sleep(1)
                if (metrics := run / "metrics.jsonl").exists():
                    steps = [json.loads(line) for line in metrics.read_text().split("\n")[:-1]]
            subprocess.run([COMMAND, "stop", run, "--now"], check=True, capture_output=True)
            launch.communicate()
    return steps
