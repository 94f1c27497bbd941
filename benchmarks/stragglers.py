"""A simulation: what moving stragglers gains, with all well and with one generator gone slow."""

import math
from unittest.mock import patch

from simulate_against_plan import profile, recipe

from areal_hex.controller import stragglers
from areal_hex.planner.making import make_plan
from areal_hex.simulator.generator import ModelledGenerator
from areal_hex.simulator.steady import simulate
from areal_hex.spec.model import load_shape

HEALTHY_SECONDS = ModelledGenerator._seconds


def speed(plan, slowdown, least_speed_up):
    def seconds(generator, passes):
        is_slow = generator._replica is plan.generators[0]
        return HEALTHY_SECONDS(generator, passes) * (slowdown if is_slow else 1)

    with (
        patch.object(ModelledGenerator, "_seconds", seconds),
        patch.object(stragglers, "LEAST_SPEED_UP", least_speed_up),
    ):
        return simulate(plan).tokens_per_s


def main():
    print("| `max_staleness` | Generators | All well | One at a third of its speed |")
    for bound in (0, 1, 4):
        job = recipe("7b", f"max_staleness={bound}", "batch.prompts=64")
        plan = make_plan(job, profile("paper"), load_shape(job.model))
        gains = (
            speed(plan, slowdown, stragglers.LEAST_SPEED_UP) / speed(plan, slowdown, math.inf)
            for slowdown in (1, 3)
        )
        print(f"| {bound} | {len(plan.generators)} |", *(f"{gain:.2f} |" for gain in gains))


if __name__ == "__main__":
    main()
