"""Half the generators are lost at once, and do not come back."""

import time
from typing import NamedTuple

from areal_hex.simulator.world import World
from areal_hex.wire import messages as m


class Loss(NamedTuple):
    """`under_way` are the tokens that the lost generators' unfinished responses had."""

    generated_again: int
    under_way: int

    @property
    def share(self):
        return self.generated_again / self.under_way


def real(run, seconds):
    """The loss falls `seconds` into the second step. No figure is the controller's."""

    def noted(name, kind):
        return sum(note["tokens"] for note in run.said(name, kind))

    lost = run.generators[::2]
    with run:
        run.wait_for_generators()
        run.wait_for_step()
        run.pace(1.25 * seconds / run.job.generation.max_new_tokens)
        time.sleep(seconds)
        for name, process in {name: run.process(name) for name in lost}.items():
            (run.notes / f"{name}.lost").touch()
            process.kill()
        run.finish()
    under_way = sum(
        run.sampled(name) + noted(name, "took over") - noted(name, "handed in") for name in lost
    )
    # A run admits no more groups than it trains, so whatever else was sampled was sampled twice.
    trained = sum(r.sampled for *_, batch in run.batches() for g in batch for r in g.responses)
    return Loss(sum(map(run.sampled, run.generators)) - trained, under_way)


def simulated(plan, seed, steps):
    """The loss falls half a step after `steps`, and the run goes on until all of it is trained."""
    world = World(plan, seed)
    for _ in range(steps):
        world.train_step()
    world.run_for(plan.predicted.step_seconds / 2)
    for number in list(plan.numbered)[::2]:
        world.kill(m.generator_name(number))
    for _ in range(plan.job.max_staleness + 1):
        world.train_step()
    assert world.max_staleness <= plan.job.max_staleness
    return Loss(int(world.tally["lost"]), int(world.tally["under way"]))
