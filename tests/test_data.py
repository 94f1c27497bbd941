"""The same rows give the same prompts and answers in every format and layout, or are reported."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import os
import subprocess
import sys
import threading
import zipfile
from collections import Counter
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import zstandard

from areal_hex.controller.epochs import mixed, shuffled
from areal_hex.data.checking import Check
from areal_hex.data.rows import read_responses
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import Job, make_job
from areal_hex.spec.reward import Reward

ANSWERS = ["007", "1e5", "1/2", "NA", "None", "TRUE", "2024-01-02", "[1, 2]", "[]", "9" * 30]
ROWS = [{"question": f'Say "{n}",\nZoë; now', "answer": a} for n, a in enumerate(ANSWERS)]
CLEAN = [(row["question"], row["answer"]) for row in ROWS]
CHAT = [{"role": "system", "content": "It's"}, {"role": "user", "content": "Q"}]
SHOWN = "Q\nYour code should pass this test:\nassert f(1)"
TESTS = json.dumps({"inputs": ["1\n"], "outputs": ["2\n"]})


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def read(source, reward="auto", tell=print, held_out=False, **data):
    data["eval" if held_out else "train"] = source
    check = Check(Job(model="a/b", reward=reward, data=data), tell, None)
    entries = list(check.entries(held_out))
    check.finish()
    return [entry if isinstance(entry, str) else entry[0][:2] for entry in entries]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="rows.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else lines(content))
        return str(tmp_path / name)

    return save


FORMS = {
    "windows.jsonl": b"\xef\xbb\xbf\r\n" + lines(ROWS).replace(b"\n", b"\r\n\r\n"),
    "capitals": lines({key.upper(): value for key, value in row.items()} for row in ROWS),
    "lines.json": lines(ROWS),
    "list.json": json.dumps(ROWS).encode(),
    "indented.json": json.dumps(ROWS, indent=1).encode(),
    "padded.json": json.dumps([row | {"pad": "x" * 200_000} for row in ROWS]).encode(),
    "a.jsonl.gz": gzip.compress(lines(ROWS)),
    "a.jsonl.bz2": bz2.compress(lines(ROWS)),
    "a.jsonl.zst": zstandard.compress(lines(ROWS)),
    "a.CSV.xz": lzma.compress(table(ROWS), preset=0),
    "a.zip": zipped({"in/a.csv": table(ROWS), "__MACOSX/in/._a.csv": "x"}),
    "a.tsv": table(ROWS, delimiter="\t"),
    "titled.csv": b"\xef\xbb\xbfMy rows, all\n\n" + table(ROWS, delimiter=";") + b";\n",
    "windows.csv": table(ROWS, lineterminator="\n").replace(b"\n", b"\r\n"),
    "joined.csv": table(ROWS[:4]) + table(ROWS[4:]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_clean_rows(name, saved):
    assert read(saved(FORMS[name], name)) == CLEAN


def test_json_answers_keep_their_types(saved):
    answers = [7, "7", 0, 0.5, 10**30 + 1, ["1/2", "0.5"]]
    rows = [{"prompt": "Q", "answer": answer, "level": float("nan")} for answer in answers]
    assert repr(read(saved(rows))) == repr([("Q", answer) for answer in answers])


def test_parquet_does_not_add_null_keys_to_messages(tmp_path):
    import pyarrow.parquet

    chats = [[CHAT[1] | {"name": "me"}], CHAT]
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": chats, "answer": ANSWERS[:2]}), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet") == list(zip(chats, ANSWERS, strict=False))


@pytest.mark.parametrize(
    "spell", [json.dumps, repr, lambda value: repr(value).replace("}, ", "}\n ")]
)
def test_chats_in_cells_are_chats(spell, saved):
    row = {"prompt": spell(CHAT), "reward_model": spell({"ground_truth": "007"})}
    assert read(saved(table([row]), "a.csv")) == [(CHAT, "007")]


def test_a_numpy_list_in_a_cell_is_not_joined(saved):
    assert read(saved(b"prompt,solutions\nQ,['1' '2']", "a.csv")) == [("Q", ["1", "2"])]


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"problem": "Q", "solution": "so \\boxed{1}", "answer": "1"}, "Q", "1"),
        ({"problem": "Q", "solution": "so \\boxed{1}"}, "Q", "so \\boxed{1}"),
        ({"prompt": CHAT, "reward_model": {"ground_truth": "1"}, "answer": "2"}, CHAT, "1"),
        ({"prompt": CHAT, "reward_model": {"ground_truth": TESTS}}, CHAT, TESTS),
        ({"messages": CHAT, "answer": "#### 1"}, CHAT, "#### 1"),
        ({"prompt": "Q", "task": "math", "solutions": ["1"], "input_output": None}, "Q", ["1"]),
        ({"prompt": "Q", "question": "R", "input_output": TESTS, "solutions": ["x"]}, "Q", None),
        ({"question": "Q", "solution": "\\boxed{2}", "label": "algebra"}, "Q", "\\boxed{2}"),
        ({"prompt": "Q", "test_list": ["assert f(1)"]}, SHOWN, None),
        ({"prompt": CHAT[1:], "test_list": ["assert f(1)"]}, [CHAT[1] | {"content": SHOWN}], None),
        ({"prompt": "Write f(x)", "test_list": ["assert f(1)"]}, "Write f(x)", None),
        ({"input": "Q", "label": "1", "metadata": {}}, "Q", "1"),
        (
            {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "answer": 1},
            CHAT[1:],
            1,
        ),
        (
            {"prompt": "def f():", "entry_point": "f", "test": "def check(f):\n assert f()"},
            "def f():",
            None,
        ),
        ({"text": "Q", "code": "x", "test_list": ["assert f(1)", "assert f(2)"]}, SHOWN, None),
        (
            {"question": "Q", "starter_code": "def f():\n", "input_output": TESTS},
            "Q\n\nStart from this code:\n```python\ndef f():\n```",
            None,
        ),
    ],
)
def test_layouts_load_as_they_are(row, prompt, answer, saved):
    assert read(saved([row])) == [(prompt, answer)]


def test_a_vague_column_never_stands_in_for_one_that_other_rows_have(saved):
    rows = [{"prompt": "Q", "answer": 1, "label": "sums"}, {"prompt": "R", "label": "sums"}]
    with pytest.raises(InputError, match="no answer: row 1 "):
        read(saved(rows))
    with pytest.raises(InputError, match="only some rows have `answer`, and others `label`"):
        read(saved(rows[::-1]))


@pytest.mark.parametrize(("reward", "answer"), [("auto", None), ("a.py:f", "pass")])
def test_a_reference_program_is_the_answer_only_for_the_users_reward(reward, answer, saved):
    path = saved([{"prompt": "Q", "solution": "pass", "input_output": TESTS, "response": ""}])
    assert read(path, reward) == [("Q", answer)]
    assert next(read_responses(path, Reward.of(reward)))[0].answer == answer


def test_code_with_an_answer_and_no_tests_is_maths_aloud(saved):
    path, told = saved([{"prompt": "Q", "task": "code", "answer": 1}]), []
    assert read(path, tell=told.append) == [("Q", 1)] and "graded as maths" in told[-1]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (b"query,gold,type\nq1,1,number\nq2,2,text\n", "query, gold, type"),
        (b",query,gold\n0,q1,1\n1,q2,label\n", "query, gold"),
        (b'query,gold\nq1,1\n"As in\nquestion,answer,id\nquestion;answer\n",2\n', "query, gold"),
        (b'"Sums, hard, all",\n\nquestion,gold\nq1,1\nq2,2\n', "question, gold"),
    ],
)
def test_a_row_is_never_taken_for_the_header(content, columns, saved):
    with pytest.raises(InputError, match=f"(?s)2 of 2 rows.*its columns are {columns};"):
        read(saved(content, "a.csv"))


def test_columns_can_be_named(saved):
    path = saved([{"prompt": "no", "Ask": "Q", "answer": "no", "meta": {"gold": 1}}])
    assert read({"path": path, "prompt": "ask", "answer": "meta.gold"}) == [("Q", 1)]


@pytest.mark.parametrize(
    ("row", "reward", "cause"),
    [
        ({"input_output": TESTS, "solutions": ["x"]}, "math", "set `reward` to `code`"),
        ({"task": "code", "solutions": ["print(1)"]}, "math", "set `reward` to `code`"),
        ({"input_output": "", "solutions": ["print(1)"]}, "auto", "no tests"),
        ({"answer": "", "label": "algebra"}, "auto", "`answer` is empty"),
        ({"prompt": "", "text": "Q is 1", "answer": 1}, "auto", "`prompt` is empty"),
        ({"task": "code", "solution": "print(1)"}, "auto", "no tests"),
        ({"answer": 1}, "code", "no tests"),
        ({"input_output": '{"inputs": ["1"], "outputs": []}'}, "code", "1 inputs but 0 outputs"),
        ({"answer": float("nan")}, "auto", "`answer` is empty"),
        ({"prompt": [{"role": "assistant", "content": "1"}]}, "a.py:f", "assistant message"),
        ({"instruction": "Add", "input": "1"}, "a.py:f", "lacks the `instruction`"),
    ],
)
def test_a_row_must_have_what_its_reward_needs(row, reward, cause, saved):
    path = saved([row if "input" in row else {"prompt": "Q"} | row])
    with pytest.raises(InputError, match=cause):
        read({"path": path, "reward": reward}, reward="other.py:f", skip_unusable=True)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl.gz", gzip.compress(lines(ROWS))[:-20], "ended before"),
        ("a.json", json.dumps(ROWS).encode()[:-1], "cut short"),
        ("a.csv", b'prompt,answer\nQ,1\n"Q,2\nQ,3\n', "line 3: unexpected end"),
        ("a.csv", b"prompt,answer\nQ,1\nQ, or R,2\n", r"row 1 \(line 3\): 3 cells under 2"),
        ("a.csv", b"prompt,answer\nQ,1\nEnd of report\n", "End of report. has no .,."),
        ("a.csv", b"prompt,answer,answer\nQ,1,2\n", "two columns are called `answer`"),
        ("a.zip", zipped({"a.csv": "", "b.csv": ""}), "holds 2 files"),
        ("a.parquet", lines(ROWS), "not a parquet file"),
        ("a.jsonl", b'{"prompt": "\\ud800", "answer": 1}', "not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused(name, content, cause, saved):
    with pytest.raises(InputError, match=f"(?s){name}: .*{cause}"):
        read(saved(content, name))


def test_unusable_rows_are_reported_together_or_skipped_aloud(saved):
    good = lines(ROWS[:1])
    first = saved(good + b'\n{"prompt": "Q"}\n{"prompt\n{"prompt": "R"}\n' + good)
    second = saved(lines([{"answer": 1}] * 25) + good, "more.jsonl")
    reports = ("no answer: rows 1, 3 (lines 3, 5)", "not JSON: row 2 (line 4)", "20) and 5 more")
    with pytest.raises(InputError) as refusal:
        read([first, second])
    assert all(text in str(refusal.value) for text in (*reports, "data.skip_unusable=true"))

    told = []
    rows = read([first, second], tell=told.append, skip_unusable=True)
    assert all(text in "".join(told) for text in (*reports, "more.jsonl: rows 5 to 30"))
    assert [number for number, row in enumerate(rows) if row == CLEAN[0]] == [0, 4, 30]


def test_responses_need_no_prompt_and_may_be_empty(saved):
    path = saved(b"Response,answer\n007,7\n,8\n", "a.csv")
    reward = Reward.of("math")
    scored = [(row.prompt, row.answer, said) for row, said in read_responses(path, reward)]
    assert scored == [("", "7", "007"), ("", "8", "")]
    with pytest.raises(InputError, match="no response: rows 0, 1"):
        list(read_responses(saved(ROWS), reward))


def test_a_name_is_a_hub_id_only_if_it_cannot_be_a_file(tmp_path, monkeypatch):
    (tmp_path / "here/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    typed = "data.train=[openai/gsm8k, dta/a.jsonl, data/gsm8k, {path: rows, split: test}]"
    job = make_job({"model": "a/b"}, tmp_path / "job.yaml", [typed, "data.eval=[a/x.csv, b/x.csv]"])
    local = [str(tmp_path / "here" / name) for name in ("dta/a.jsonl", "data/gsm8k", "rows")]
    assert [source.path for source in job.data.train] == ["openai/gsm8k", *local]
    assert job.data.eval_names == ["a/x.csv", "b/x.csv"]


@pytest.mark.parametrize("weights", [(3, 1), (0.7, 0.2, 0.1), (1, 1, 5, 0.25, 2)])
def test_a_mix_keeps_its_shares_and_each_files_epochs(weights):
    weights = [Fraction(str(weight)) for weight in weights]
    files = [range(100 * n, 100 * n + 3 + n) for n in range(len(weights))]
    order = mixed([shuffled(rows, 5, n) for n, rows in enumerate(files)], weights)
    drawn = [order(number) for number in reversed(range(400))][::-1]
    for n, (rows, weight) in enumerate(zip(files, weights, strict=True)):
        own = [(epoch, row) for row, epoch in drawn if row in rows]
        whole = len(own) // len(rows)
        assert sorted(own[: whole * len(rows)]) == [(e, r) for e in range(whole) for r in rows]
        for start, length in ((0, 400), (7, 10), (123, 37)):
            count = Counter(row // 100 for row, _ in drawn[start : start + length])[n]
            assert abs(count - length * weight / sum(weights)) < (len(weights) - 1).bit_length()


@pytest.mark.slow
def test_folders_saved_by_datasets(tmp_path):
    from datasets import Dataset, DatasetDict

    rows = Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "one", num_shards=2)
    DatasetDict(train=rows, test=rows.take(2)).save_to_disk(tmp_path / "two")
    for shard in range(2):
        rows.shard(2, shard).to_csv(tmp_path / f"files/part-{shard}.csv")
    assert read(tmp_path / "one") == read(tmp_path / "two") == read(tmp_path / "files") == CLEAN
    assert read(tmp_path / "two", held_out=True) == CLEAN[:2]
    assert read({"path": str(tmp_path / "one"), "split": "train"}, held_out=True) == CLEAN
    for name, content in (HUB_FILES | {"unlisted.csv": table(ROWS)}).items():
        (tmp_path / "card/main").mkdir(parents=True, exist_ok=True)
        (tmp_path / "card" / name).write_bytes(content)
    assert read({"path": str(tmp_path / "card"), "subset": "main"}) == CLEAN
    with pytest.raises(InputError, match="no split 'tset'; set `split`: did you mean 'test'"):
        read({"path": str(tmp_path / "two"), "split": "tset"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "held_out", "cause"),
    [
        ("a.jsonl b.jsonl aime_eval.jsonl", False, "a.jsonl, b.jsonl would be left out"),
        ("a.jsonl b.jsonl c.csv", False, "c.csv would be left out"),
        ("test.jsonl", False, "no split 'train'; set `split`"),
        ("a.jsonl", True, "no split 'test'; set `split`"),
        (
            "train-a.jsonl train-b.jsonl test.jsonl notes.txt .old.jsonl",
            False,
            r"split train \(train-a.jsonl, train-b.jsonl\).*\(train-a.jsonl:2, train-b.jsonl:2\)",
        ),
    ],
)
def test_a_folder_is_read_as_meant_or_refused(files, held_out, cause, saved, tmp_path):
    for name in files.split():
        saved([ROWS[0], {"question": "Q"}], name)
    with pytest.raises(InputError, match=f"(?s){cause}"):
        read(tmp_path, held_out=held_out)


CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/a.csv}, {split: test, path: main/b.csv}]
- config_name: other
  data_files: main/b.csv
---
"""
HUB_FILES = {"README.md": CARD.encode(), "main/a.csv": table(ROWS), "main/b.csv": table(ROWS[:2])}
COMMIT = "c" * 40
READ_FROM_HUB = """
import json, test_data as t
def attempt(source, **options):
    try:
        return t.read(source, tell=len, **options)
    except t.InputError as error:
        return str(error)
main = {"path": "lab/sums", "subset": "main"}
wrong = [attempt("lab/sums"), attempt("lab/x")]
print(json.dumps([attempt(main), attempt(main, held_out=True), *wrong]))
"""


class Hub(BaseHTTPRequestHandler):
    """The few calls of the hub's API that reading the data set lab/sums makes."""

    def _answer(self):
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        _, known, call = unquote(urlsplit(self.path).path).partition("/datasets/lab/sums")
        kind, _, name = [*call.lstrip("/").split("/", 2), "", ""][:3]
        listed = [
            {"type": "file", "path": path, "size": len(content), "oid": COMMIT}
            for path, content in HUB_FILES.items()
        ] + [{"type": "directory", "path": "main", "oid": COMMIT}]
        body = {
            "resolve": HUB_FILES.get(name),
            "tree": [entry for entry in listed if os.path.dirname(entry["path"]) == name],
            "paths-info": [entry for entry in listed if entry["path"] in unquote(asked.decode())],
        }.get(kind, {"id": "lab/sums", "sha": COMMIT})
        found = known and body is not None
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(200 if found else 404)
        self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = _answer


@pytest.mark.slow
def test_a_hub_id_is_read_without_inferring_types(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-c", READ_FROM_HUB],
            cwd=os.path.dirname(__file__),
            env=os.environ | hub | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdout=subprocess.PIPE,
            check=True,
        )
        server.shutdown()
    train, test, unnamed, absent = json.loads(done.stdout)
    assert train == [list(row) for row in CLEAN] and test == train[:2]
    assert "'main', 'other'" in unnamed and "`subset`" in unnamed
    assert absent.startswith("lab/x: no such file or folder, and the Hugging Face hub")
