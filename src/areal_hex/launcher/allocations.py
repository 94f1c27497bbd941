"""A plan's processes, gathered into jobs: by role, pool and number of GPUs a node."""

import math
import sys
import zlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from areal_hex.spec.architecture import HEAD
from areal_hex.spec.cases import PROGRAM_MB
from areal_hex.spec.cluster import Cluster, Node, Role, Slurm
from areal_hex.spec.job import BYTES_PER_VALUE, Job
from areal_hex.spec.machine import cores
from areal_hex.spec.plan import CHECKPOINT_BYTES, Plan, node_of
from areal_hex.spec.records import Allocation, Process
from areal_hex.spec.reward import BUILT_IN
from areal_hex.spec.run import RunFolder
from areal_hex.wire.messages import CONTROLLER, REWARD, generator_name

MOST_GENERATOR_JOBS = 16  # in a pool; past that, a job takes several nodes
REPLANNER_GB = 1
PROCESS_GB = 6
REWARD_WORKER_GB = 0.5
CHECKPOINT_FILE_GB = 2
BATCH_BYTES_PER_TOKEN = 24  # a token and its log-probability, as received and as decoded
PACK_BYTES_PER_TOKEN = 64  # a trainer rank holds its replica's packs on the host


class _Wanted(NamedTuple):
    name: str
    role: Role
    number: int
    devices: tuple[str, ...]
    host_gb: float


def slurm_of(cluster: Cluster, allocation: Allocation) -> Slurm:
    if allocation.pool:
        return cluster.pools[allocation.pool].slurm
    return cluster.services.slurm or Slurm()


def _python(plan: Plan, role: Role, slurm: Slurm, run: RunFolder) -> list[str]:
    chosen, job = getattr(plan.cluster.python, role), plan.job
    if not slurm.container:
        return [chosen or sys.executable]
    folders: list[str | Path] = [run.path]
    if role in ("trainer", "generator"):
        folders.append(job.model if Path(job.model).is_absolute() else constants.HF_HUB_CACHE)
    if role == "reward":
        folders += dict.fromkeys(code.home for _, code in job.user_code if code.home)
    binds = [f"--bind={folder}" for folder in folders]
    return ["apptainer", "exec", "--nv", *binds, str(slurm.container), chosen or "python3"]


def _batch_gb(plan: Plan, bytes_per_token: float = BATCH_BYTES_PER_TOKEN) -> float:
    job = plan.job
    length = job.lengths.response_mean or job.generation.max_new_tokens
    return job.batch.responses * length * bytes_per_token / 1e9


def _gpu_processes(plan: Plan) -> list[_Wanted]:
    def on_host(pool: str, device_gb: float, copies_gb: float) -> float:
        """On a CPU, the plan's figure has the copies in it."""
        return device_gb if plan.cluster.pools[pool].device == "cpu" else copies_gb

    value_gb = BYTES_PER_VALUE[plan.precision] / 1e9
    file_gb = max(CHECKPOINT_FILE_GB, 4 * plan.shape.table_parameters / 1e9)
    wanted: list[_Wanted] = []
    changes = plan.most_changed  # of a copy: a change takes less room than the value
    for stage, layers in zip(plan.trainer.stages, plan.trainer.layer_ranges, strict=True):
        batch_gb = _batch_gb(plan, BATCH_BYTES_PER_TOKEN + PACK_BYTES_PER_TOKEN / stage.dp)
        parameters = sum(map(math.prod, plan.shape.tensors(layers).values()))
        critic = parameters - math.prod(plan.shape.tensors(layers).get(HEAD, (0,)))
        state_gb = (parameters + critic * plan.job.algorithm.critic) * CHECKPOINT_BYTES / 1e9
        # Ranks share out a snapshot while it is written.
        saving_gb = min(state_gb / len(stage.devices) + file_gb, state_gb)
        # A stage's first rank serves its weights, and finds changes against the version before.
        served_gb = parameters * value_gb * (2 + changes if changes else 1)
        for device in stage.devices:
            rank, copies_gb = len(wanted), saving_gb + served_gb * (device == stage.devices[0])
            gb = PROCESS_GB + batch_gb + on_host(stage.pool, stage.memory_gb, copies_gb)
            wanted.append(_Wanted(f"trainer-{rank}", "trainer", rank, (device,), gb))
    staged_gb = plan.shape.parameters * value_gb * (1 + changes + plan.job.generation.fp8)
    for index, replica in plan.numbered.items():
        weights_gb = on_host(replica.pool, replica.tp * replica.memory_gb, staged_gb)
        host_gb = (1 + replica.tp) * PROCESS_GB + weights_gb
        wanted.append(_Wanted(generator_name(index), "generator", index, replica.devices, host_gb))
    return wanted


def _gpu_allocation(
    plan: Plan, run: RunFolder, name: str, nodes: dict[Node, list[_Wanted]]
) -> Allocation:
    cluster, local = plan.cluster, plan.cluster.launcher == "local"
    pool_name = next(iter(nodes)).pool
    pool, processes = cluster.pools[pool_name], []
    # Decoding gains little from more threads, and the trainer takes up whatever it leaves idle.
    together = plan.shares_device and plan.job.max_staleness > 0
    for wanted in nodes.values():
        used = sorted({device for process in wanted for device in process.devices})
        # SLURM shows a job only its own GPUs. Locally, all of the machine's are there.
        place = {d: int(d.rpartition("/")[2]) if local else n for n, d in enumerate(used)}
        threads = max(cores() // len(used), 1) if local else pool.slurm.cpus_per_gpu
        processes.append(
            [
                Process(
                    name=process.name,
                    role=process.role,
                    index=process.number,
                    python=_python(plan, process.role, pool.slurm, run),
                    threads=max(threads // 2, 1)
                    if process.role == "generator" and together
                    else threads,
                    device=pool.device,
                    gpus=[place[device] for device in process.devices],
                )
                for process in wanted
            ]
        )
    needed_gb = max(sum(process.host_gb for process in wanted) for wanted in nodes.values())
    return Allocation(
        name=name,
        pool=pool_name,
        nodes=processes,
        node_names=[pool.slurm.nodes[node.number] for node in nodes if pool.slurm.nodes],
        gpus_per_node=len(used),
        cpus_per_node=pool.slurm.cpus_per_gpu * len(used),
        memory_gb_per_node=math.ceil((pool.slurm.memory_gb_per_gpu or 0) * len(used) or needed_gb),
        usd_per_gpu_hour=pool.usd_per_gpu_hour,
    )


def _grading_gb(job: Job) -> float:
    """For each of `reward_workers`: a process in each set of workers, and the programs they run."""
    parts = [part for reward in job.rewards for part in reward.parts]
    sets = 1 + (bool(parts[1:]) and any(part.use not in BUILT_IN for part in parts))
    graded = [p.args.get("memory_mb", PROGRAM_MB) for p in parts if p.use in ("code", "auto")]
    programs_mb = max(graded, default=0) + PROGRAM_MB * bool(job.environment)
    return (sets + bool(job.environment)) * REWARD_WORKER_GB + float(programs_mb) / 1000


def _add_services(plan: Plan, run: RunFolder, allocation: Allocation) -> None:
    cluster, services = plan.cluster, plan.cluster.services
    slurm = slurm_of(cluster, allocation)
    allocation.nodes[0][:0] = [
        Process(CONTROLLER, "controller", 0, _python(plan, "controller", slurm, run)),
        Process(REWARD, "reward", 0, _python(plan, "reward", slurm, run)),
    ]
    held_gb = (plan.job.max_staleness + 2) * _batch_gb(plan) / 2
    allocation.memory_gb_per_node += math.ceil(
        2 + REPLANNER_GB + held_gb + services.reward_workers * _grading_gb(plan.job)
    )
    allocation.cpus_per_node += services.cpus
    allocation.service_cpus, allocation.usd_per_cpu_hour = services.cpus, services.usd_per_cpu_hour


def allocate(plan: Plan, run: RunFolder) -> list[Allocation]:
    cluster, local = plan.cluster, plan.cluster.launcher == "local"
    by_node: defaultdict[tuple[str, Node], list[_Wanted]] = defaultdict(list)
    for process in _gpu_processes(plan):
        by_node[
            "all" if local or plan.shares_device else process.role, node_of(process.devices[0])
        ].append(process)

    generating = Counter(node.pool for role, node in by_node if role == "generator")
    by_job: defaultdict[tuple[str, str, int, int], dict[Node, list[_Wanted]]] = defaultdict(dict)
    for (role, node), wanted in by_node.items():
        gpus = len({device for process in wanted for device in process.devices})
        # In powers of two, so that a few nodes more or less leave the other jobs as they are.
        shift = ((generating[node.pool] - 1) // MOST_GENERATOR_JOBS).bit_length()
        by_job[role, node.pool, gpus, (node.number >> shift) * (role == "generator")][node] = wanted
    allocations = []
    for (role, pool, gpus, _), nodes in by_job.items():
        name = f"{role}-{pool}"
        if role == "generator":
            name += f".{next(iter(nodes.values()))[0].number}"
        elif sum(key[:2] == (role, pool) for key in by_job) > 1:
            name += f"+{gpus}"
        allocations.append(_gpu_allocation(plan, run, name, nodes))

    if cluster.services.slurm and not local:
        own = Allocation(
            name="services", pool=None, nodes=[[]], cpus_per_node=0, memory_gb_per_node=0
        )
        own.node_names = list(cluster.services.slurm.nodes[:1])
        allocations.insert(0, own)
    preemptible = {name for name, pool in cluster.pools.items() if pool.preemptible}
    _add_services(plan, run, min(allocations, key=lambda job: job.pool in preemptible))
    for allocation in allocations:
        allocation.interface = "lo" if local else slurm_of(cluster, allocation).interface
        # SLURM reuses job ids, so we recognise our jobs by name as well.
        allocation.job_name = f"hex-{zlib.crc32(bytes(run.path)):08x}-{allocation.name}"
    # Whole nodes first, or small jobs could scatter over the nodes that the large ones need.
    return sorted(allocations, key=lambda allocation: -allocation.gpus_per_node)
