"""Grades the reference solutions of data files, and times that against a fresh interpreter a test.

The other side is this same Python without its site packages' start-up, under bubblewrap, with the
program and the test in one process. Both grade one program at a time, turn and turn about.
"""

import argparse
import gzip
import json
import resource
import shutil
import site
import subprocess
import sys
import time
from pathlib import Path

from areal_hex.rewards.code import check_isolation, score
from areal_hex.rewards.code.extract import program_in
from areal_hex.rewards.code.matching import same_output
from areal_hex.spec.cases import Printed, Returned, cases_of

PACKAGES = site.getsitepackages()[0]
FRESH = ["--unshare-all", "--die-with-parent", "--new-session", "--clearenv", "--cap-drop", "ALL"]
for folder in ("/usr", "/lib", "/lib64", sys.base_prefix, PACKAGES):
    FRESH += ["--ro-bind-try", folder, folder]
FRESH += [str(Path(sys.executable).resolve()), "-I", "-S", "-c"]
START = f"""import resource, sys
resource.setrlimit({resource.RLIMIT_AS}, (2**31, 2**31))
sys.path.append({PACKAGES!r})
exit = quit = sys.exit
"""


def fresh_score(response, row):
    cases = cases_of(None, row)
    source = START + program_in(response, cases)
    for test in cases.tests:
        if isinstance(test, Returned):
            check = f"assert {cases.function}(*{test.arguments!r}) in {test.accepted!r}"
        else:
            check = "" if isinstance(test, Printed) else test.code
        done = subprocess.run(
            [shutil.which("bwrap"), *FRESH, f"{source}\n{check}"],
            input=b"" if check else test.input.encode(),
            capture_output=True,
        )
        if done.returncode or not (check or same_output(done.stdout, test.output.encode())):
            return 0.0
    return 1.0


def programs(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        for number, row in enumerate(map(json.loads, file), 1):
            solutions = row.get("solutions") or [row.get("canonical_solution") or row["code"]]
            for place, solution in enumerate(solutions, 1):
                yield f"row {number}, solution {place}", solution, row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--compare", type=int, metavar="N", help="time N programs of each file")
    arguments = parser.parse_args()
    check_isolation()
    graders = {"areal-hex": lambda response, row: score(response, None, row)}
    if arguments.compare:
        graders["fresh interpreter"] = fresh_score
    for path in arguments.files:
        chosen = list(programs(path))
        if arguments.compare:
            chosen = chosen[:: max(1, len(chosen) // arguments.compare)][: arguments.compare]
        seconds, passed = dict.fromkeys(graders, 0.0), dict.fromkeys(graders, 0)
        for place, solution, row in chosen:
            for name, grader in graders.items():
                start = time.perf_counter()
                reward = grader(solution, row)
                seconds[name] += time.perf_counter() - start
                passed[name] += int(reward)
                if not reward:
                    print(f"{path.name}, {place}: 0 from {name}", flush=True)
        for name in graders:
            rate = len(chosen) / seconds[name]
            print(f"{path.name}, {name}: {passed[name]} of {len(chosen)} pass, {rate:.2f} a second")
        if arguments.compare:
            print(f"{path.name}: {seconds['fresh interpreter'] / seconds['areal-hex']:.2f}x")


if __name__ == "__main__":
    main()
