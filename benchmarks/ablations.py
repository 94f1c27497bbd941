"""What asynchrony and interruption gain, in real runs with the trainer and a generator apart.

On a machine without GPUs each of the two gets half of the cores. The model is the small random one
of calibration.py, whose responses have geometric lengths, so a few are far longer than the rest.
"""

import argparse
import json
import tempfile
from pathlib import Path

import calibration
import shapes

from areal_hex.spec.job import load_job
from areal_hex.spec.machine import this_machine

SIZE = (4, 8, 1024)
VARIANTS = {
    "synchronous": ["max_staleness=0"],
    "max_staleness 4, not interruptible": ["max_staleness=4", "generation.interruptible=false"],
    "max_staleness 4": ["max_staleness=4"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="of each timed run")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as name:
        folder, cluster = Path(name), this_machine().model_dump(mode="json")
        cluster["pools"]["local"]["gpus_per_node"] = 2
        (folder / "cluster.yaml").write_text(json.dumps(cluster))
        calibration.write_inputs(folder)
        source, first = calibration.write_job(folder, SIZE, 10**6, 0), None
        for variant, settings in VARIANTS.items():
            job = load_job(source, [*settings, "replanning.enabled=false"]).model_dump(mode="json")
            steps = shapes.run_ours(job, seconds, "--cluster", folder / "cluster.yaml")
            steps = steps[job["max_staleness"] :]  # the first batches hold the short responses
            rate = shapes.rate(steps)
            first = first or rate
            print(f"{variant:36}{rate:7.0f} tokens/s {rate / first:5.2f}x, {len(steps) - 1} steps")


if __name__ == "__main__":
    main()
