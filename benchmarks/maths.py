"""The maths grader beside plain math-verify: how often each is right, and how fast.

python benchmarks/maths.py GSM8K_SOLUTIONS.jsonl.gz MATH500.jsonl HARDVERIFY.jsonl [--half report]

Each set is graded once by each grader, in a fresh process with empty caches.
The clock is CPU time, and starts after the imports.
"""

import argparse
import gzip
import json
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor


def rows(path):
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def sets(options):
    """Lists of (response, reference, label)."""
    gsm8k = [
        (given["solution"], row["ground_truth"].rpartition("A:")[2].strip(), given["is_correct"])
        for row in rows(options.gsm8k)
        for given in row.values()
        if isinstance(given, dict)
    ]
    math = rows(options.math500)
    own = [(row["solution"], row["answer"], True) for row in math]
    others = [
        (row["solution"], other["answer"], False)
        for row, other in zip(math, math[1:] + math[:1], strict=True)
        if row["answer"] != other["answer"]
    ]
    chance = random.Random(0)
    thoughts = ("\n\n".join(row["solution"] for row in chance.sample(math, 60)) for _ in range(100))
    long = [
        (f"<think>{thought}</think>\n{response}", answer, label)
        for thought, (response, answer, label) in zip(
            thoughts, own[:50] + others[50:100], strict=True
        )
    ]
    hard = rows(options.hardverify)[options.half == "report" :: 2]
    found = {
        "GSM8K, labelled solutions": gsm8k,
        "MATH-500, own solutions": own,
        "MATH-500, the next row's answer": others,
        "MATH-500 after long reasoning": long,
    }
    for name, column, label in (("right", "fn_output", True), ("wrong", "tn_output", False)):
        found[f"HardVerify, {name}"] = [(boxed(r[column]), r["ground_truth"], label) for r in hard]
        found[f"HardVerify, {name}, bare"] = [(r[column], r["ground_truth"], label) for r in hard]
    return {name: cases for name, cases in found.items() if options.only in name}


def boxed(text):
    return f"\\boxed{{{text}}}"


def ours():
    import latex2sympy2_extended  # noqa: F401 (a run pays for it once, at its first formula)

    from areal_hex.rewards.maths import score

    return score


def plain():
    from math_verify import parse, verify

    def score(response, answer):
        reference = parse(answer if answer.replace("\\$", "").count("$") > 1 else boxed(answer))
        return verify(reference, parse(response.rpartition("</think>")[2]))

    return score


def measure(grader, cases):
    score = grader()
    start = time.process_time()
    agreed = sum(bool(score(response, answer)) == label for response, answer, label in cases)
    return agreed, len(cases) / (time.process_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("gsm8k", "math500", "hardverify"):
        parser.add_argument(name)
    parser.add_argument("--half", choices=["develop", "report"], default="develop")
    parser.add_argument("--only", default="", help="the sets whose name holds this")
    options = parser.parse_args()
    print("| Set | Rows | Agree | math-verify | Per second | math-verify | Ratio |")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, cases in sets(options).items():
            (a, fast), (b, slow) = (pool.submit(measure, g, cases).result() for g in (ours, plain))
            cells = name, len(cases), a, b, round(fast), round(slow), round(fast / slow, 1)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
