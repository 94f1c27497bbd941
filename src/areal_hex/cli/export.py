import shlex
from typing import Annotated

from typer import Exit, Option

from areal_hex.cli.options import ClusterName, Json, PlanOrJob, Settings
from areal_hex.spec.errors import InputError, suggestion


def export(
    source: PlanOrJob,
    to: Annotated[str, Option(metavar="areal|verl|slime", help="The system.", show_default=False)],
    cluster: ClusterName = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Print the placement in another system's settings, or say what it cannot express."""
    from areal_hex.cli.planning import resolve
    from areal_hex.export import systems
    from areal_hex.report.terminal import err, print_json, say

    if not (system := systems.SYSTEMS.get(to.lower())):
        raise InputError(f"--to {to}: {suggestion(to, systems.SYSTEMS)}")
    found = systems.export(resolve(source, cluster, settings or []), to.lower())
    notes = [f"{system.title} cannot express {what}." for what in found.cannot_express]
    notes += [f"The plan counts on {what}, which is not set here." for what in found.not_carried]
    if found.settings:
        notes += [f"Save as {n}:\n{systems.as_yaml(text)}" for n, text in found.files.items()]
        notes.append(system.usage)
    elif found.pins:
        pins = shlex.join(word for pin in found.pins for word in ("--set", pin))
        notes.append(f"For a plan that it can express, add to this command: {pins}")
    else:
        notes.append("Plan for a --cluster of two GPUs or more.")
    if as_json:
        print_json(found)
    else:
        print(system.write(found.settings) if found.settings else "", end="", flush=True)
        say("\n".join(notes), err)
    raise Exit(0 if found.settings else 2)
