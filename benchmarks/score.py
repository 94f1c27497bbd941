"""`areal-hex score` beside a plain loop over math-verify, from start to exit, on the same rows.

python benchmarks/score.py GSM8K_SOLUTIONS.jsonl.gz MATH500.jsonl HARDVERIFY.jsonl
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from maths import sets

PLAIN = """import json, sys, maths
score = maths.plain()
print([score(row["response"], row["answer"]) for row in map(json.loads, open(sys.argv[1]))])"""


def seconds(*command):
    """Wall and CPU time, the latter with all the processes that it starts."""
    before, start = sum(os.times()[2:4]), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=Path(__file__).parent)
    return time.perf_counter() - start, sum(os.times()[2:4]) - before


def main():
    gsm8k, math500, hardverify = sys.argv[1:]
    options = Namespace(gsm8k=gsm8k, math500=math500, hardverify=hardverify, half="", only="")
    found = sets(options)
    files = {
        "GSM8K": found["GSM8K, labelled solutions"],
        "MATH-500": found["MATH-500, own solutions"] + found["MATH-500, the next row's answer"],
    }
    print("| Set | Rows | `score` | Its CPU | math-verify | Its CPU | Ratio |")
    for name, cases in files.items():
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            for response, answer, _ in cases:
                print(json.dumps({"response": response, "answer": answer}), file=file, flush=True)
            ours = seconds(Path(sys.executable).with_name("areal-hex"), "score", file.name)
            plain = seconds(sys.executable, "-c", PLAIN, file.name)
        times = (f"{value:.1f} s" for value in (*ours, *plain))
        print("|", " | ".join((name, str(len(cases)), *times, f"{plain[0] / ours[0]:.1f}")), "|")


if __name__ == "__main__":
    main()
