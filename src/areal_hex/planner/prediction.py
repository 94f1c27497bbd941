"""A design is put on devices, timed over their real links, and written up as a plan."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from areal_hex.costs.basis import ROUGH, Side, basis
from areal_hex.costs.hardware import GB
from areal_hex.costs.lengths import filtered_share, lengths_of
from areal_hex.costs.links import Update
from areal_hex.costs.preemption import mean_step, trainer_risk, working_share
from areal_hex.costs.rounding import rounded
from areal_hex.costs.steps import Links, links_of
from areal_hex.planner.generation import Generators, Held
from areal_hex.planner.memory import Frame
from areal_hex.planner.pipelines import Pipeline
from areal_hex.planner.placement import place
from areal_hex.planner.replicas import Kind, replica_memory
from areal_hex.planner.training import Split, split_layers
from areal_hex.planner.workload import Workload
from areal_hex.spec.plan import Bottleneck, Generator, Plan, Predicted, Stage, Trainer, node_of

LOOSE_STALENESS = 1000


class Load(NamedTuple):
    running: int
    cache: int
    tokens_per_s: float


class Timing(NamedTuple):
    split: Split
    update: Update
    generation: float
    step: float
    bottleneck: Bottleneck
    loads: dict[Kind, Load]


def time_step(
    work: Workload,
    pipeline: Pipeline,
    replicas: Sequence[Kind],
    links: Links,
    layers: Sequence[int] = (),
) -> Timing | None:
    """None if it does not fit."""
    if not (split := split_layers(work, pipeline.frame, pipeline.kinds, links, layers)):
        return None
    update = work.update(pipeline.kinds[-1].pool, links.to_generators)
    held, staleness = split.seconds + update.hold, work.job.max_staleness
    shared, wanted = work.cluster.gpus == 1, Counter(replicas)
    taken = split.memory[0] * shared
    generators = Generators(work, staleness, taken)
    if not wanted.keys() <= set(generators.kinds):
        return None
    counts = np.array([wanted[kind] for kind in generators.kinds])

    def fewest(these: Generators, held: Held) -> float:
        return these.fewest_seconds(counts.dot, held, work.shortest_step(held.seconds))

    # On a shared device the generator's clock stands still while the trainer's runs.
    beside = Held(lag=update.lag) if shared else Held(held, *update)
    span = fewest(generators, beside)
    capacity = generators.capacity(span, beside)
    share, gate = capacity.share, int((counts @ capacity.share).argmax())
    early = 0 if shared else work.early_share * split.seconds
    waiting = 0 if staleness else held - early + update.lag
    step, generation = span, (span - waiting) / (counts @ share)[gate]
    slots = generators.slots(capacity, gate)
    if shared:
        # They share it evenly, so batches pile up only for a generator that falls behind.
        in_turns = Generators(work, 0, taken)
        if (generation := fewest(in_turns, beside)) <= held:
            one_batch = in_turns.capacity(generation, beside)
            slots = in_turns.slots(one_batch, int(one_batch.share.argmax()))
        else:
            generation = max(span, held)
        step = held + generation

    bottleneck: Bottleneck = "generation"
    if (held >= generation) if shared or not staleness else (held >= step * 0.999):
        bottleneck = "training"
    elif work.reward_seconds >= generation * 0.999:
        bottleneck = "reward"
    elif not shared:
        unhurried = Generators(work, LOOSE_STALENESS).capacity(generation, Held()).share
        bottleneck = "staleness" if (counts @ unhurried).max() > 1.1 else "generation"
    made_tokens = work.made_responses * work.lengths.response
    loads = {
        kind: Load(n, generators.caches[kind], part * made_tokens / span)
        for kind, n, part in zip(generators.kinds, slots, share[:, gate], strict=True)
    }
    return Timing(split, update, generation, step, bottleneck, loads)


def _generator(work: Workload, kind: Kind, load: Load) -> Generator:
    pool, kv_tokens = work.pools[kind.pool], min(load.cache, load.running * work.context)
    return Generator(
        pool=kind.pool,
        engine=work.engine(pool),
        tp=kind.tp,
        max_running=load.running,
        kv_tokens=kv_tokens,
        memory_gb=round(replica_memory(work, kind).total(kv_tokens) / GB, 1),
        tokens_per_s=rounded(load.tokens_per_s * (1 + 1e-6)),
        devices=(),
    )


def write_up(work: Workload, pipeline: Pipeline, replicas: Sequence[Kind], bound: float) -> Plan:
    """`bound` is a step time that no plan reaches."""
    devices = place(work.cluster, pipeline, replicas)
    plan = _write_up(work, pipeline, replicas, *devices, bound)
    assert plan
    return plan


def predict_again(work: Workload, plan: Plan, as_running: bool = False) -> Plan | None:
    """The same trainer and replicas on other work. `as_running`, they cannot take more at once."""
    trainer, stages, replicas = plan.trainer, plan.trainer.stages, plan.generators
    if as_running:
        slots = defaultdict(list)
        for replica in replicas:
            slots[replica.pool, replica.tp].append(replica.max_running)
        work = replace(work, slots=tuple((kind, sum(n) // len(n)) for kind, n in slots.items()))
    frame = Frame(stages[0].dp, trainer.cp, trainer.ep, trainer.pack_tokens, trainer.recompute)
    return _write_up(
        work,
        Pipeline(frame, tuple(Kind(stage.pool, stage.tp) for stage in stages), ()),
        [Kind(replica.pool, replica.tp) for replica in replicas],
        [stage.devices for stage in stages],
        [replica.devices for replica in replicas],
        math.inf,
        [stage.layers for stage in stages],
    )


def _write_up(
    work: Workload,
    pipeline: Pipeline,
    replicas: Sequence[Kind],
    stage_devices: Sequence[Sequence[str]],
    replica_devices: Sequence[Sequence[str]],
    bound: float,
    layers: Sequence[int] = (),
) -> Plan | None:
    job, cluster, frame = work.job, work.cluster, pipeline.frame
    links = links_of(cluster, stage_devices, replica_devices)
    if not (timing := time_step(work, pipeline, replicas, links, layers)):
        return None
    risk = trainer_risk(work.pools[kind.pool] for kind in pipeline.kinds)
    split, step = timing.split, mean_step(job, risk, timing.step)
    over_run, undisturbed = step, timing
    if any(work.pools[kind.pool].preemptible for kind in replicas):
        pools = {n: p.model_copy(update={"preemptible": False}) for n, p in work.pools.items()}
        calm = replace(work, pools=pools)
        undisturbed = time_step(calm, pipeline, replicas, links, split.layers) or timing
    if job.lengths.final_response_mean:  # Simpson's rule, over the run's start, middle and end
        ends = [replace(work, lengths=lengths_of(job, work.shape, at)) for at in (0, 1)]
        timings = [time_step(end, pipeline, replicas, links, split.layers) for end in ends]
        over_run = (4 * step + sum(mean_step(job, risk, end.step) for end in timings if end)) / 6

    stages = [
        Stage(
            pool=kind.pool,
            layers=split.layers[number],
            tp=kind.tp,
            dp=frame.dp,
            memory_gb=round(split.memory[number] / GB, 1),
            devices=tuple(stage_devices[number]),
        )
        for number, kind in enumerate(pipeline.kinds)
    ]
    working = {
        k: _generator(work, k, load) for k, load in timing.loads.items() if load.tokens_per_s
    }
    generators = [
        working[kind].model_copy(update={"devices": tuple(devices)})
        for kind, devices in zip(replicas, replica_devices, strict=True)
        if kind in working
    ]
    sides: dict[Side, Sequence[Stage | Generator]] = {"training": stages, "generation": generators}
    devices = sorted({device for parts in sides.values() for p in parts for device in p.devices})
    held = [work.pools[node_of(device).pool] for device in devices]
    usd = sum(pool.usd_per_gpu_hour for pool in held) + cluster.services.usd_per_hour
    paid = usd - sum(pool.usd_per_gpu_hour * (1 - working_share(pool)) for pool in held)
    bases = [
        basis(work.pools[name], side)
        for side, parts in sides.items()
        for name in sorted({part.pool for part in parts})
    ]
    if filtered_share(job) or (job.max_staleness and not job.generation.interruptible):
        bases.append(ROUGH)
    weakest = max(bases, key=lambda found: found.likely_error)
    rate, hours = work.step_tokens / step, job.steps * over_run / 3600
    return Plan(
        job=job,
        cluster=cluster,
        shape=work.shape,
        precision=work.precision,
        trainer=Trainer(
            stages=tuple(stages),
            cp=frame.cp,
            ep=frame.ep,
            pack_tokens=frame.pack_tokens,
            recompute=bool(frame.recompute),
        ),
        generators=tuple(generators),
        predicted=Predicted(
            tokens_per_s=rounded(rate),
            upper_bound_tokens_per_s=rounded(work.step_tokens / mean_step(job, work.risk, bound)),
            step_seconds=rounded(step),
            bottleneck=timing.bottleneck,
            usd_per_hour=rounded(usd),
            usd_per_million_tokens=rounded(paid / 3600 / rate * 1e6),
            generation_seconds=rounded(timing.generation),
            training_seconds=rounded(split.seconds),
            weight_seconds=rounded(timing.update.hold),
            weight_lag_seconds=rounded(timing.update.lag),
            reward_seconds=rounded(work.reward_seconds),
            run_hours=rounded(hours),
            run_usd=rounded(hours * paid),
            preemption_loss=round(max(1 - undisturbed.step / step, 0), 4),
            basis=weakest.source,
            likely_error=weakest.likely_error,
        ),
    )
