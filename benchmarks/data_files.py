"""Whether data files read the same however they are saved, and how fast a million rows are checked.

python benchmarks/data_files.py same FILE...
python benchmarks/data_files.py speed gsm8k_test.jsonl [--rows N] [--form csv] [--limit TOKENS]
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from areal_hex.controller.epochs import row_order
from areal_hex.data.formats import read_file
from areal_hex.data.layouts import Layout
from areal_hex.data.sources import Records
from areal_hex.launcher.prepare import prepare
from areal_hex.spec.cases import cases_of
from areal_hex.spec.data import Source
from areal_hex.spec.prompts import Prompts
from areal_hex.spec.reward import Reward
from areal_hex.spec.run import RunFolder

COMMAND = Path(sys.executable).with_name("areal-hex")
CLUSTER = "pools: {a: {gpu: h100, gpus_per_node: 8, usd_per_gpu_hour: 2}}"


def saved_forms(rows, folder):
    """The rows as pandas and `datasets` save them."""
    import datasets
    import pandas as pd

    datasets.disable_progress_bars()
    frame, dataset = pd.DataFrame(rows, dtype=object), datasets.Dataset.from_list(rows)
    for packing in ("", ".gz", ".zst", ".bz2", ".xz", ".zip"):
        frame.to_json(folder / f"pandas.jsonl{packing}", orient="records", lines=True)
    frame.to_json(folder / "list.json", orient="records")
    frame.to_json(folder / "indented.json.gz", orient="records", indent=2, force_ascii=False)
    frame.to_csv(folder / "pandas.csv")
    frame.to_csv(folder / "pandas.tsv.gz", sep="\t", index=False)
    frame.rename(columns=str.upper).to_csv(
        folder / "windows.csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    )
    dataset.to_csv(folder / "datasets.csv")
    dataset.to_json(folder / "datasets.json")
    dataset.to_parquet(folder / "datasets.parquet")
    dataset.save_to_disk(folder / "dataset")
    datasets.DatasetDict(test=dataset.take(1), train=dataset).save_to_disk(folder / "splits")
    for shard in range(2):
        dataset.shard(2, shard).to_parquet(folder / f"shards/train-0000{shard}-of-00002.parquet")
    return sorted(folder.iterdir())


def trained_on(path):
    layout = Layout(source := Source(path=str(path)), Reward.of("auto"))
    rows = (layout.row(record) for _, record in Records(source, False, layout.names))
    # CSV has no way to tell a program's own Windows line ends from the file's.
    return [
        (row.prompt, row.answer, repr(cases_of(row.answer, row.columns)).replace(r"\r\n", r"\n"))
        for row in rows
    ]


def same(options):
    for file in options.files:
        clean = trained_on(file)
        with tempfile.TemporaryDirectory() as folder:
            forms = saved_forms([row for _, row in read_file(file, ())], Path(folder))
            differing = [form.name for form in forms if trained_on(form) != clean]
        print(f"{file.name}: {len(clean)} rows, {len(forms)} forms, differing: {differing or None}")


def write_many(options, path):
    """The file's rows over and over, each with new numbers in its question."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    rows, draw = trained_on(options.files[0]), random.Random(0).randrange
    made = (
        {"question": f"Problem {n}, of {draw(1000)} points. {prompt}", "answer": answer}
        for n in range(options.rows)
        for prompt, answer, _ in [rows[n % len(rows)]]
    )
    if options.form == "parquet":
        made = (
            {
                "data_source": "gsm8k",
                "prompt": [{"role": "user", "content": row["question"]}],
                "reward_model": {"style": "rule", "ground_truth": row["answer"].split()[-1]},
            }
            for row in made
        )
        pyarrow.parquet.write_table(pa.Table.from_pylist(list(made)), path)
    elif options.form == "csv":
        pyarrow.csv.write_csv(pa.Table.from_pylist(list(made)), path)
    else:
        with path.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in made)


def apart(function, *arguments):
    """In another process, whose memory does not count towards what is measured."""
    (
        process := multiprocessing.get_context("fork").Process(target=function, args=arguments)
    ).start()
    process.join()


def write_copy(run):
    began = time.process_time()
    prepare(run.plan, run, lambda note: None)
    size = sum(file.stat().st_size for file in run.data.iterdir())
    print(f"checked and copied: {time.process_time() - began:.1f} s of CPU, {size / 1e6:.0f} MB")


def draw_prompts(run, count=10_000):
    def private():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    job, before, prompts = run.plan.job, private(), Prompts(run.data)
    order = row_order(prompts, job)
    prompts.tokens(order(0)[0])
    began = time.process_time()
    for number in range(count):
        prompts.tokens(order(number)[0])
    print(
        f"the controller: {(time.process_time() - began) / count * 1e3:.2f} ms a prompt, "
        f"{(private() - before) / 1e6:.0f} MB of its own memory, with the tokenizer"
    )


def speed(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = folder / f"rows.{options.form}"
        apart(write_many, options, path)
        data = {"train": str(path), "max_prompt_tokens": options.limit, "skip_unusable": True}
        (folder / "job.yaml").write_text(json.dumps({"model": options.model, "data": data}))
        (folder / "cluster.yaml").write_text(CLUSTER)
        began = time.monotonic()
        launch = subprocess.Popen(
            [COMMAND, "launch", "job.yaml", "--cluster=cluster.yaml", "--dry-run", "--run-dir=run"],
            cwd=folder,
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(launch.pid, 0)
        assert status == 0
        print(
            f"{options.rows:,} rows in {path.stat().st_size / 1e6:.0f} MB of {options.form}: "
            f"{time.monotonic() - began:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
            f"{usage.ru_maxrss / 1e3:.0f} MB at most"
        )
        if options.copy:
            apart(write_copy, RunFolder(folder / "run"))
            draw_prompts(RunFolder(folder / "run"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("same", "speed"))
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--form", choices=("jsonl", "csv", "parquet"), default="jsonl")
    parser.add_argument("--limit", type=int, default=1024)
    parser.add_argument("--copy", action="store_true", help="also write the run's copy and read it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    {"same": same, "speed": speed}[options.what](options)
