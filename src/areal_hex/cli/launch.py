import time
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from areal_hex.cli.options import ClusterName, Json, PlanOrJob, Probe, Settings, Wait


def launch(
    source: PlanOrJob,
    cluster: ClusterName = None,
    run_dir: Annotated[
        Path | None, Option(help="Where the run lives. Default: runs/NAME-TIME.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only write the plan and the scripts.")
    ] = False,
    wait: Wait = None,
    probe: Probe = True,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Check everything, then start the run here or submit it to SLURM."""
    from areal_hex.cli.planning import resolve
    from areal_hex.cli.waiting import report
    from areal_hex.launcher import checks, runs
    from areal_hex.report.plan import print_plan
    from areal_hex.report.terminal import err, print_json, say
    from areal_hex.spec.run import RunFolder

    plan = resolve(source, cluster, settings or [])
    run = RunFolder(
        run_dir or Path("runs", f"{Path(source).stem}-{time.strftime('%Y%m%d-%H%M%S')}")
    )
    if not as_json:
        print_plan(plan)
        say()
    if warning := checks.time_warning(plan):
        say(f"warning: {warning}", err)
    if dry_run:
        runs.dry_run(plan, run, probe, tell=lambda note: say(note, err))
        scripts = sorted(map(str, run.scripts.glob("*.sbatch")))
        if as_json:
            print_json({"run": str(run.path), "scripts": scripts})
        else:
            say("\n  ".join(["Nothing was started. Written:", str(run.plan_file), *scripts]))
        return
    wait = plan.cluster.launcher == "local" if wait is None else wait
    attempt = runs.launch(plan, run, attached=wait, probe=probe, tell=lambda note: say(note, err))
    if wait and not as_json:
        say(f"Started {run.path}")
    raise Exit(report(attempt, wait, as_json) == "failed")
