"""A generator that disagrees with the trainer leaves the pool, and a healthy one never does."""

import numpy as np
import pytest
from test_controller import started, tokens

from areal_hex.controller.gap import GapWatch
from areal_hex.controller.machine import Dismiss, End
from areal_hex.spec.errors import RunError
from areal_hex.spec.job import Job
from areal_hex.spec.records import StepRecord
from areal_hex.wire import messages as m

LIMIT, HEALTHY = 0.15, 0.03


def dismissed(errors, steps, ages, drift=0.1, groups=16):
    """Each name that leaves, with the step. Prompts differ several times over, and so do steps."""
    random, watch, pool, out = np.random.default_rng(0), GapWatch(LIMIT, False), list(errors), {}
    for step in range(1, steps + 1):
        makers, learnt = random.choice(pool, groups).tolist(), drift * random.lognormal(0, 1)
        gaps = []
        for name in makers:
            age, count = int(random.choice(ages)), int(random.integers(8, 400))
            rounding = errors[name](step) * random.lognormal(-0.1, 0.5)
            gaps.append({age: (count * (rounding + age * learnt * random.lognormal(0, 1)), count)})
        for name in watch.note(gaps, makers, pool, step):
            out[name] = step
            pool.remove(name)
            watch.forget(name)
    return out


def level(value):
    return lambda step: value


@pytest.mark.slow
def test_healthy_generators_stay():
    pool = {"a": level(HEALTHY), "b": level(2 * HEALTHY), "c": level(HEALTHY / 100)}
    assert dismissed(pool, steps=1000, ages=range(5)) == {}


@pytest.mark.parametrize(("ages", "error", "within"), [([0], 0.5, 5), ([2, 3], 3, 60)])
def test_wrong_generators_leave_by_fresh_tokens_or_by_stale_ones(ages, error, within):
    pool = dict.fromkeys("ab", level(HEALTHY)) | dict.fromkeys("xy", level(error))
    out = dismissed(pool, steps=100, ages=ages, drift=0.02)
    assert out.keys() == {"x", "y"} and max(out.values()) <= within


def test_a_gap_that_grows_on_all_generators_dismisses_none_and_ends_the_run():
    watch, pool = GapWatch(0.3, fp8=True), ["a", "b", "c"]
    with pytest.raises(RunError, match=r"reached 0\.30\d* by step 15\d, .*fp8=false"):
        for step in range(1, 200):
            gaps = [{0: (step * share, 500)} for share in (1, 1.3, 1.6)]
            assert watch.note(gaps, pool, pool, step) == {}


@pytest.mark.parametrize("first", [HEALTHY, 1])
def test_the_controller_acts_on_the_gaps_and_logs_them_by_gpu(first):
    controller = started(Job(model="a/b", batch={"prompts": 8, "responses_per_prompt": 1}), [1, 1])
    controller._gap_watch = GapWatch(LIMIT, False)
    for name, replica in controller._router.replicas.items():
        replica.gpu = f"type of {name}"
    makers = {
        e.message.group: e.role for e in controller.effects if isinstance(e.message, m.Generate)
    }
    batch = [*(in_order := sorted(makers, key=makers.get))[:4], *in_order[-4:]]
    for group in batch:
        controller.handle(makers[group], m.Generated(group, 0, tokens(1)), 0)
        controller.handle(m.REWARD, m.Graded(group, 0, 0), 0)
    gaps = [{0: (200 * (first if makers[n] == "generator-0" else 1), 200)} for n in batch]
    controller.effects.clear()
    controller.handle(m.TRAINER, m.Trained(0, 0, 0, 0.5, 0, gaps), 0)
    effects = {type(effect): effect for effect in controller.effects}
    if first > LIMIT:
        assert effects.keys() == {End} and "no generator does better" in effects[End].cause
    else:
        assert (effects[Dismiss].role, effects[Dismiss].for_good) == ("generator-1", True)
        by_gpu = {"type of generator-0": {0: HEALTHY}, "type of generator-1": {0: 1}}
        assert effects[StepRecord].gaps_by_gpu == by_gpu
