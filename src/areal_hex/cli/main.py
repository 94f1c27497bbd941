"""The `areal-hex` command. Commands import what they need as they run, so `--help` is quick."""

import sys

import typer

from areal_hex.cli.calibrate import calibrate
from areal_hex.cli.cost_report import cost_report
from areal_hex.cli.discover import discover
from areal_hex.cli.estimate import estimate
from areal_hex.cli.export import export
from areal_hex.cli.launch import launch
from areal_hex.cli.plan import plan
from areal_hex.cli.resume import resume
from areal_hex.cli.score import score
from areal_hex.cli.simulate import simulate
from areal_hex.cli.status import status
from areal_hex.cli.stop import stop
from areal_hex.spec.errors import InputError

app = typer.Typer(
    help="Asynchronous RL for language models on whatever mix of GPUs a SLURM cluster has.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    discover,
    calibrate,
    estimate,
    plan,
    simulate,
    export,
    score,
    launch,
    status,
    cost_report,
    stop,
    resume,
):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (InputError, OSError) as error:
        from areal_hex.report.terminal import err, say

        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        say(f"error: {message}", err)
        sys.exit(2)
