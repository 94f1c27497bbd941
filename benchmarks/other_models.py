"""A trainer's step and peak memory with a reference model and a critic, against the predictions.

The model is made up, and the time is that of one CPU thread. The cost model is scaled by the plain
step, as `calibrate` would do, so what is tested is how it counts the further passes.
"""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from areal_hex.launcher.environment import CPU_TUNING

ALGORITHMS = {
    "plain": {},
    "reference": {"kl": 0.01},
    "critic": {"preset": "ppo"},
    "both": {"preset": "ppo", "kl": 0.01},
}
MODEL = {"hidden": 768, "mlp": 2048, "layers": 6, "words": 8192, "tied": False}
PROMPT, LENGTHS = 32, np.full((2, 4), 64)


def measure(name):
    import torch.distributed as dist
    from trainer import make_groups, make_learner

    from areal_hex.costs.steps import TrainerCost
    from areal_hex.spec.machine import this_machine
    from areal_hex.trainer import storage

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    limits = 4 * PROMPT, 512  # plans expect a quarter of the first
    learner = make_learner("cpu", (2, 4), limits, **MODEL, algorithm=ALGORITHMS[name])
    for model in filter(None, (learner._reference, learner.critic and learner.critic.model)):
        for weight in model.parameters():
            weight.data.normal_(weight.dim() == 1, 0.02)
    learner.step(make_groups(learner, 2, LENGTHS // 32), 0)  # Adam's state exists from here on
    began = time.process_time()
    learner.step(make_groups(learner, PROMPT, LENGTHS), 0)
    seconds = time.process_time() - began
    # The worst moment: a full pack, with generators' weights on offer and a checkpoint unwritten.
    held = [*storage._snapshot(learner, Path()), *(t.clone() for _, t in learner.stage_tensors())]
    learner.step(make_groups(learner, PROMPT, LENGTHS * 4 - 16), 0)
    del held
    peak, plan = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, learner.plan
    cluster = plan.cluster.changed(pools={"box": this_machine().pools["local"]})
    cost = TrainerCost(plan.model_copy(update={"cluster": cluster}))
    predicted = cost.minibatch_seconds(LENGTHS.ravel(), False)
    print(seconds, predicted, peak, plan.trainer.stages[0].memory_gb)


def main():
    environment = os.environ | CPU_TUNING | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment["CUDA_VISIBLE_DEVICES"], scale = "", None
    for name in ALGORITHMS:  # a fresh process for each peak
        said = subprocess.check_output([sys.executable, __file__, name], env=environment)
        seconds, predicted, peak, planned = map(float, said.split()[-4:])
        scale = scale or seconds / predicted
        print(
            f"{name:10} predicted {predicted * scale:.2f} s, took {seconds:.2f} s; "
            f"planned {planned:.1f} GB, peak {peak:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
