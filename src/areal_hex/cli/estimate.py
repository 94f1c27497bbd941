import csv
import io
import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from areal_hex.cli.options import Json


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that begins like a formula."""
    formula = isinstance(cell, str) and re.match(r"[=@]|[-+](?![\d.]*$)", cell)
    return f"'{cell}" if formula else cell


def estimate(
    cases: Annotated[
        Path, Argument(help="A CSV table of generation or training cases.", show_default=False)
    ],
    models: Annotated[
        Path | None,
        Option(metavar="DIR", help="Holds MODEL.json for each model. Default: models/ beside it."),
    ] = None,
    cluster: Annotated[
        str | None,
        Option(help="A cluster whose pools the gpu column may name, with their calibration."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Predict the tokens per second of each row in a table."""
    from areal_hex.costs.basis import basis
    from areal_hex.costs.rounding import rounded
    from areal_hex.estimate.table import read_table
    from areal_hex.report.terminal import print_json
    from areal_hex.spec.cluster import load_cluster
    from areal_hex.spec.shipped import PROFILES, locate

    pools = load_cluster(locate(cluster, PROFILES)).pools if cluster else {}
    rows = []
    for row in read_table(cases, models or cases.parent / "models", pools):
        source, likely_error = basis(row.pool, row.case.SIDE)
        predicted = rounded(row.tokens_per_s())
        added = {"predicted_tokens_per_s": predicted, "basis": source, "likely_error": likely_error}
        rows.append(row.cells | added)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a table leaves as it came, in any locale
        sys.stdout.reconfigure(encoding="utf-8")
    if as_json:
        print_json(rows)
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_as_text, rows[0]))
        writer.writerows(map(_as_text, row.values()) for row in rows)
