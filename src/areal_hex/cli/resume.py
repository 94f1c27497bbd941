from typing import Annotated

from typer import Exit, Option

from areal_hex.cli.options import Json, Probe, Run, Settings, Wait


def resume(
    run: Run,
    plan: Annotated[str | None, Option(help="Carry on under this plan or job file.")] = None,
    cluster: Annotated[str | None, Option(help="Plan again, for this cluster.")] = None,
    keep_data: Annotated[
        bool, Option("--keep-data", help="Go on with the run's copy of a data file that changed.")
    ] = False,
    wait: Wait = None,
    probe: Probe = True,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Carry on from the last checkpoint."""
    from areal_hex.cli.planning import resolve, revise
    from areal_hex.cli.waiting import report
    from areal_hex.launcher import runs
    from areal_hex.report.plan import print_plan
    from areal_hex.spec.run import RunFolder

    folder = RunFolder.open(run)
    if plan:
        chosen = resolve(plan, cluster, settings or [])
    else:
        chosen = revise(folder.plan, folder.plan_file, cluster, settings or [])
    if not as_json and chosen.parts != folder.plan.parts:
        print_plan(chosen)
    wait = chosen.cluster.launcher == "local" if wait is None else wait
    attempt = runs.resume(folder, chosen, attached=wait, probe=probe, keep_data=keep_data)
    raise Exit(report(attempt, wait, as_json) == "failed")
