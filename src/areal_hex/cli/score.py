from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from areal_hex.cli.options import Json, Settings

MOST_WORKERS = 16


def score(
    file: Annotated[Path, Argument(help="Rows as for training, each with a `response`.")],
    reward: Annotated[
        str | None,
        Option(
            help="As in a job: math (the default), code, auto, file.py:function, a URL, a list."
        ),
    ] = None,
    job_file: Annotated[
        str | None, Option("--job", help="Take the reward, its deadline and the model from a job.")
    ] = None,
    model: Annotated[
        str | None, Option(help="Whose tokenizer to use, for rewards that read token ids.")
    ] = None,
    timeout: Annotated[float | None, Option(help="Seconds for one grading. Default: 60.")] = None,
    workers: Annotated[
        int | None, Option(min=1, max=1024, help="Processes. Default: the cores, up to 16.")
    ] = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Grade a file of responses, as training would."""
    import asyncio

    from areal_hex.data.templates import TOKENIZER_FILES
    from areal_hex.report.scores import as_record, print_scores
    from areal_hex.report.terminal import print_json
    from areal_hex.rewards.calls import Setup
    from areal_hex.rewards.grader import code_of
    from areal_hex.rewards.scoring import score_file
    from areal_hex.spec.job import load_job, make_job
    from areal_hex.spec.machine import cores
    from areal_hex.spec.model import model_folder
    from areal_hex.spec.shipped import EXAMPLES, locate

    options = {"reward": reward, "model": model, "timeouts.reward_seconds": timeout}
    settings = [*(settings or []), *(f"{k}={v}" for k, v in options.items() if v is not None)]
    if job_file:
        job = load_job(locate(job_file, EXAMPLES), settings)
    else:
        job = make_job({"model": "none"}, Path("score"), settings)
    setup = Setup(code_of([job.reward]), job.timeouts.reward_seconds, job.steps)
    if job_file or model:
        setup.model = str(model_folder(job.model, list(TOKENIZER_FILES)))
    workers = workers or min(cores(), MOST_WORKERS)
    outcomes = asyncio.run(score_file(file.absolute(), job.reward, setup, job.data, workers))
    if as_json:
        print_json([as_record(outcome) for outcome in outcomes])
    else:
        print_scores(outcomes)
