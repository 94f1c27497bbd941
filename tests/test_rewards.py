import asyncio
import contextlib
import json
import signal
import subprocess
import sys
from array import array
from pathlib import Path

import psutil
import pytest
import tokenizers
from aiohttp import web
from support import COMMAND, cli, cli_json, wait_until

from areal_hex.rewards.calls import Call, Failure, Given, Score, Setup, Turn
from areal_hex.rewards.grader import Grader, Member, code_of, total
from areal_hex.rewards.loaded import Loaded
from areal_hex.rewards.observations import Observations
from areal_hex.rewards.server import Server
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import Job, make_job
from areal_hex.spec.prompts import Rendered, Row, write_prompts
from areal_hex.spec.reward import Reward
from areal_hex.spec.run import RunFolder
from areal_hex.wire.messages import Grade, Graded, GradingFailed, Observed

ROW = Row("What?", "4", {"level": 2})
SPECIAL = ["<|user|>", "<|model|>", "<|end|>", "<|eos|>", "<think>", "</think>"]
# Like Qwen3's, it drops the reasoning of earlier turns.
TEMPLATE = (
    "{% for m in messages %}{{ '<|model|>' if m.role == 'assistant' else '<|user|>' + m.role }}\n"
    "{{ m.content.split('</think>')[-1] | trim if m.role == 'assistant' else m.content }}<|end|>\n"
    "{% endfor %}<|model|><think>"
)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A tokenizer with a token for each character, and its folder."""
    vocabulary = {chr(n): n for n in range(128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL)
    folder = tmp_path_factory.mktemp("letters")
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer, folder


@pytest.fixture(autouse=True)
def _undo_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def packed(tokenizer, text):
    return array("i", tokenizer.encode(text).ids).tobytes()


def reward_of(folder, source, **keys):
    (folder / "mine.py").write_text(source)
    return Reward.of({"use": f"{folder}/mine.py:score", **keys})


def call_of(*responses, row=ROW, tokenizer=None):
    def tokens(text):
        return tokenizer and packed(tokenizer, text)

    stored, prompt = json.dumps(row).encode(), tokens("<|user|>What?")
    return Call(0, 0, [Turn(tokens(r), given=Given(stored, prompt, r)) for r in responses], step=3)


def outcomes(reward, call, model=None):
    loaded, logged = Loaded(Setup(code_of([reward]), 5, 10, model and str(model))), {}
    returned = loaded.run(call, logged)
    returned = asyncio.run(returned) if asyncio.iscoroutine(returned) else returned
    return loaded.read(call, returned, logged)


@pytest.mark.parametrize(
    "written",
    [
        "Math",
        "verl.py",
        "package.module.function",
        "https://judge.test/score",
        ["auto", {"use": "a.py:f", "weight": -0.5, "name": "style", "args": {"floor": 1e-6}}],
    ],
)
def test_a_reward_survives_being_stored(written, tmp_path):
    (tmp_path / "package").mkdir()
    given = {"model": "m", "reward": written, "environment": "tool.py:Tool"}
    job = make_job(given, tmp_path / "job.yaml")
    assert Job.model_validate_json(job.model_dump_json()) == job
    assert {code.home for _, code in job.user_code} - {None} == {tmp_path}


def test_settings_count_paths_from_here_and_reach_into_an_environment(tmp_path):
    given = {"model": "m", "environment": "tool.py:Tool"}
    job = make_job(given, tmp_path / "job.yaml", ["reward=[math, a.py]", "environment.max_turns=3"])
    assert str(job.reward) == f"math + {Path.cwd()}/a.py:compute_score"
    assert (job.environment.file, job.environment.max_turns) == (tmp_path / "tool.py", 3)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ([], "1 to 32 parts"),
        (["a.py:f", "b.py:f"], "two parts are called 'f'"),
        ({"use": "math", "group": True}, "`group` does not apply"),
        ("https://me:secret@judge.test", "token_variable"),
        ({"use": "code", "args": {"memory_mb": "1 GB"}}, "args.memory_mb should be a number"),
    ],
)
def test_a_malformed_reward_is_refused(written, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        make_job({"model": "m", "reward": written}, Path("job.yaml"))
    assert "secret" not in str(refusal.value)


SAID = "<think>a</think>b<|end|>"
FORMS = {
    "ours": """
def score(row, answer, *, prompt, response, scale=10):
    return (prompt, response, answer, row["level"]) == ("What?", "<think>a</think>b", "4", 2)""",
    "ours by keywords": """
async def score(**given):
    return sorted(given) == ["answer", "prompt", "response", "row"]""",
    "verl": """
def score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
    return (data_source, solution_str, ground_truth, extra_info["id"]) == ("gsm", "ab", 4, 7)""",
    "verl's own graders": """
def score(solution_str, ground_truth, method="strict"):
    return (solution_str, ground_truth) == ("ab", 4)""",
    "verl's batch": """
def score(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    return [(data_sources, solution_strs, ground_truths) == (["gsm"], ["ab"], [4])]""",
    "areal": """
from areal.utils import logging
logger = logging.getLogger("Mine")
def score(prompt, completions, prompt_ids, completion_ids, answer, **kwargs):
    sizes = len(prompt_ids), len(completion_ids), kwargs["level"], answer
    return (prompt, completions, sizes) == ("<|user|>What?", SAID, (6, 5, 2, "4"))""",
    "areal, with other names": """
def score(p, text, asked, said, **task):
    return text == SAID and said[1] == ord("a")""",
    "trl": """
def score(prompts, completions, completion_ids, level, trainer_state, **kwargs):
    seen = prompts, completions, len(completion_ids[0]), level, trainer_state.global_step
    return [seen == (["What?"], ["ab"], 5, [2], 3)]""",
    "trl, for messages": """
def score(completions, solution, **kwargs):
    return [c[0]["content"] + s == "ab4" for c, s in zip(completions, solution)]""",
    "slime": """
from slime.utils.types import Sample
async def score(args, sample: Sample, **kwargs):
    assert isinstance(sample, Sample) and sample.status == Sample.Status.COMPLETED
    sizes = len(sample.tokens), sample.response_length, sample.metadata
    return (sample.response, sample.label, sizes) == (SAID, "4", (11, 5, {"hard": True}))""",
    "slime's group": """
async def score(args, samples, **kwargs):
    return [sample.prompt == "<|user|>What?" for sample in samples]""",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gets_what_its_own_system_gives(form, letters, tmp_path):
    columns = {
        "prompt": "What?", "level": 2, "data_source": "gsm", "extra_info": {"id": 7},
        "reward_model": {"ground_truth": 4}, "metadata": {"hard": True},
    }  # fmt: skip
    call = call_of(SAID, row=Row("What?", "4", columns), tokenizer=letters[0])
    call.turns[0].given.response = "<think>a</think>b"
    reward = reward_of(tmp_path, f"{FORMS[form]}\nSAID = {SAID!r}")
    assert outcomes(reward, call, letters[1]) == [Score(1)]


@pytest.mark.parametrize(
    ("source", "keys", "expected"),
    [
        (
            "def score(solution_str): return {'score': 0.5, 'acc': True, 'pred': '7'}",
            {},
            Score(0.5, {"acc": 1}),
        ),
        (
            "def score(args, sample): return {'score': 2, 'acc': args.top}",
            {"key": "acc", "args": {"top": 3}},
            Score(3, {"score": 2}),
        ),
        ("def score(solution_str, bonus): return bonus", {"args": {"bonus": 2}}, Score(2)),
        ("def score(*a, **k): return len(k['solution_str'])", {"form": "verl"}, Score(3)),
        ("def score(completions): return [None]", {}, Score(None)),
        (
            "def score(completions, log_metric): return [log_metric('size', 3) or 0]",
            {},
            Score(0, {"size": 3}),
        ),
    ],
)
def test_results_and_keys(source, keys, expected, tmp_path):
    assert outcomes(reward_of(tmp_path, source, **keys), call_of("abc")) == [expected]


def test_a_function_cannot_change_the_row_for_the_next_response(tmp_path):
    reward = reward_of(tmp_path, "def score(row): return row.pop('level')")
    loaded = Loaded(Setup(code_of([reward]), 5))
    assert [loaded.run(call_of("a"), {}) for _ in range(2)] == [2, 2]


def test_a_file_imports_its_neighbours_and_they_hide_no_peer(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "slime", raising=False)
    (tmp_path / "slime.py").touch()
    (tmp_path / "next_door.py").write_text("N = 2")
    source = """import next_door
from slime.utils.types import Sample
from .next_door import N
def score(): return N * next_door.N"""
    assert outcomes(reward_of(tmp_path, source), call_of("")) == [Score(4)]


def test_two_parts_cannot_import_different_neighbours_of_one_name(tmp_path):
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        (folder / "namesake.py").touch()
        (folder / "mine.py").write_text("import namesake\ndef a(): ...\ndef b(): ...")
    reward = Reward.of([f"{tmp_path}/{name}/mine.py:{name}" for name in "ab"])
    with pytest.raises(InputError, match=r"b/namesake\.py has the name of .*a/namesake\.py"):
        Loaded(Setup(code_of([reward]), 5))


@pytest.mark.slow
def test_an_edit_does_not_reach_a_worker_that_starts_later(tmp_path):
    source = "import os, near\ndef score(response): return near.N + 1 if response else os._exit(1)"
    (tmp_path / "near.py").write_text("N = 1")

    async def run():
        async with grading(reward_of(tmp_path, source), 5, workers=1) as grade:
            (tmp_path / "near.py").write_text("N = 100")
            reward_of(tmp_path, source.replace("+ 1", "+ 10"))
            assert (await grade("")).kind == "crash"
            assert await grade("a") == Score(2)

    asyncio.run(run())


def test_weights_that_add_up_to_one_give_full_marks():
    reward = Reward.of([{"use": f"a.py:f{n}", "weight": n / 10} for n in (7, 2, 1)])
    assert total(reward, [Score(1)] * 3).value == 1


def test_parts_are_weighed_and_named():
    reward = Reward.of(["math", {"use": "a.py:f", "weight": -0.5, "name": "style"}])
    assert total(reward, [Score(1), Score(1, {"n": 3})]) == Score(
        0.5, {"math": 1, "style": 1, "style/n": 3}
    )
    assert total(reward, [Score(None), Score(4)]) == Score(-2, {"style": 4})
    assert total(reward, [Score(None), Score(None)]).kind == "not_finite"
    assert total(reward, [Score(1), Failure("crash", "oh")]) == Failure("crash", "style: oh")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def scores(response): ...", "did you mean 'scores'"),
        ("def score(completion): ...", "asks for 'completion'"),
        ("def score(response, environment): ...", "asks for 'environment'"),
        ("def score(*a, **k): ...", "with `form`"),
        ("from verl import DataProto", "install verl .* if it only names a type"),
        ("from slime.rollout.rm_hub import f1", "install slime"),
        ("def score(:", "SyntaxError"),
    ],
)
def test_a_reward_file_that_cannot_work_is_refused(source, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        outcomes(reward_of(tmp_path, source), call_of(""))


@contextlib.asynccontextmanager
async def grading(reward, seconds, workers=1):
    grader = Grader([reward], Setup(code_of([reward]), seconds), workers)
    try:
        await grader.ready()
        yield lambda response, *member: grader.grade(
            reward, call_of(response), Member(*member or (0, 0, 1))
        )
    finally:
        await grader.close()


async def until_gone(pids):
    async with asyncio.timeout(20):
        for pid in pids:
            with contextlib.suppress(psutil.NoSuchProcess):
                while psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                    await asyncio.sleep(0.05)


MOODY = """
import asyncio, os, pathlib, subprocess, time

time.sleep(float(os.environ.get("IMPORT_SECONDS", 0)))

def leave_a_child():
    child = subprocess.Popen(["sleep", "600"], start_new_session="IMPORT_SECONDS" in os.environ)
    with pathlib.Path(__file__).with_name("pids").open("a") as pids:
        print(os.getpid(), child.pid, file=pids)

def plain(response):
    if response == "hang":
        leave_a_child()
        9 ** 9 ** 9 ** 9
    if response == "die":
        os._exit(7)
    results = {"nan": float("nan"), "none": None, "text": "1", "good": 0.5}
    return asyncio.run(asyncio.sleep(0, results[response]))

async def waiting(response):
    if response == "wait":
        leave_a_child()
        await asyncio.sleep(600)
    await asyncio.sleep(0.2 if response == "good" else 0.1)
    return 0.5 if response == "good" else plain(response)
"""


@pytest.mark.slow
def test_failures_are_not_scores_and_a_hung_grader_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("IMPORT_SECONDS", "1.5")  # longer than the deadline
    expected = {
        "nan": ("not_finite", "nan"), "none": ("not_finite", "None"), "text": ("not_finite", "'1'"),
        "other": ("crash", "KeyError: 'other' (mine.py, line"), "die": ("crash", "exit code 7"),
        "hang": ("timeout", "within 1 s"),
    }  # fmt: skip

    async def run():
        async with grading(reward_of(tmp_path, MOODY + "score = plain"), 1, workers=2) as grade:
            *failures, good = await asyncio.gather(*map(grade, [*expected, "good"]))
            assert good == Score(0.5)
            for failure, (kind, cause) in zip(failures, expected.values(), strict=True):
                assert failure.kind == kind and cause in failure.reason
            await until_gone((tmp_path / "pids").read_text().split())

    asyncio.run(run())


@pytest.mark.slow
def test_calls_that_wait_share_a_worker_but_not_their_faults(tmp_path):
    async def run():
        async with grading(reward_of(tmp_path, MOODY + "score = waiting"), 1) as grade:
            for bad, kind in (("wait", "timeout"), ("hang", "timeout"), ("die", "crash")):
                before, failure, after = await asyncio.gather(*map(grade, ["good", bad, "good"]))
                assert (before, failure.kind, after) == (Score(0.5), kind, Score(0.5))
            await until_gone((tmp_path / "pids").read_text().split())

    asyncio.run(run())


@pytest.mark.slow
def test_a_plain_function_with_concurrency_runs_in_threads(tmp_path):
    source = "import threading\nall_in = threading.Barrier(5)\ndef score(): return all_in.wait()"

    async def run():
        async with grading(reward_of(tmp_path, source, concurrency=5), 20) as grade:
            scores = await asyncio.gather(*map(grade, "abcde"))
            assert {score.value for score in scores} == set(range(5))

    asyncio.run(run())


@pytest.mark.slow
def test_a_group_is_graded_together_and_a_fault_falls_on_its_cause(tmp_path):
    source = "def score(completions): return [len(completions) / int(c) for c in completions]"

    async def run():
        async with grading(reward_of(tmp_path, source), 60) as grade:
            asked = [("4", 0, 1, 2), ("1", 1, 0, 2), ("1", 0, 0, 2), ("0", 1, 1, 2)]
            *scores, failure = await asyncio.gather(*(grade(*one) for one in asked))
            assert scores == [Score(0.5), Score(1), Score(2)] and "ZeroDivision" in failure.reason

    asyncio.run(run())


@pytest.mark.slow
def test_a_remote_grader_is_retried_and_asked_many_things_at_once(monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "s3cret")
    everyone, seen = asyncio.Barrier(40), []

    async def judge(request):
        seen.append(asked := await request.json())
        if asked["response"] == "refused":
            return web.Response(status=401, text=f"bad {request.headers['Authorization']}")
        if asked["response"] == "busy":
            return web.json_response({"score": 1}, status=200 if seen.count(asked) > 1 else 503)
        await everyone.wait()
        return web.json_response(int(asked["response"]))

    async def run():
        (app := web.Application()).router.add_post("/", judge)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/"
        async with grading(Reward.of({"use": url, "token_variable": "JUDGE_TOKEN"}), 30) as grade:
            asked = ["refused", "busy", *map(str, range(40))]
            refused, *scores = await asyncio.gather(*map(grade, asked))
        await runner.cleanup()
        assert refused.kind == "crash" and "401: bad Bearer <token>" in refused.reason
        assert scores == [Score(1), *map(Score, range(40))] and len(seen) == 43
        assert {"prompt": "What?", "response": "7", "label": "4"} in seen

    asyncio.run(run())


@pytest.mark.slow
def test_score(letters, tmp_path):
    with_template(letters, TEMPLATE).save_pretrained(tmp_path / "model")
    program = "```python\ndef f(x): return x + 1\n```"
    rows = [
        {"prompt": "3+4?", "answer": 7, "response": "</think>\\boxed{7}"},
        {"prompt": "3+4?", "answer": 7, "response": "\\boxed{7}"},
        {"test_list": ["assert f(1) == 2"], "response": "</think>" + program},
        {"response": "7"},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "mine.py").write_text(
        "def size(args, samples):\n"
        "    print('no part of the JSON')\n"
        "    return [{'score': len(samples), 'tokens': s.response_length} for s in samples]\n"
    )
    (tmp_path / "job.yaml").write_text(
        "model: model\nreward: [auto, {use: mine.py:size, weight: 2}]"
    )
    *scores, failure = cli_json("score", "rows.jsonl", "--job", "job.yaml", cwd=tmp_path)
    # The template opens the reasoning, and the second response never closes it.
    assert [score["reward"] for score in scores] == [5, 4, 3]
    assert scores[0]["parts"] == {"auto": 1, "size": 2, "size/tokens": 10}
    assert failure["reward"] is None and "no answer" in failure["reason"]
    summary = cli("score", "rows.jsonl", "--reward", "mine.py:size", cwd=tmp_path).stdout
    assert "Failed: 4 crash" in summary and "give `score` a --model" in summary


@pytest.mark.slow
def test_a_worker_outlives_slurms_warning_and_can_still_terminate_its_own(tmp_path):
    source = """import os, signal, subprocess
def score():
    os.kill(os.getpid(), signal.SIGTERM)
    (child := subprocess.Popen(["sleep", "60"])).terminate()
    return child.wait()"""

    async def run():
        async with grading(reward_of(tmp_path, source), 5) as grade:
            assert await grade("") == Score(-signal.SIGTERM)

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        asyncio.run(run())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@pytest.mark.slow
def test_workers_end_with_their_server(tmp_path):
    reward = reward_of(tmp_path, MOODY + "score = plain")
    (tmp_path / "rows.jsonl").write_text('{"response": "hang"}')
    with subprocess.Popen([COMMAND, "score", tmp_path / "rows.jsonl", f"--reward={reward}"]) as run:
        wait_until(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text())
        run.kill()
    asyncio.run(until_gone((tmp_path / "pids").read_text().split()))


def with_template(letters, template):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=letters[0], chat_template=template)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "role", "prompt", "ending", "expected"),
    [
        (TEMPLATE, "user", None, "<|end|>", "\n<|user|>user\n{}<|end|>\n<|model|><think>"),
        (TEMPLATE, "tool", None, "<|eos|>", "<|end|>\n<|user|>tool\n{}<|end|>\n<|model|><think>"),
        (TEMPLATE, "user", [128, 65], "<|end|>", "\n<|user|>user\n{}<|end|>\n<|model|><think>"),
        (TEMPLATE, "user", [65], "<|eos|>", "\n{}\n"),
        (None, "user", None, "<|eos|>", "\n{}\n"),
    ],
)
def test_observed_tokens(template, role, prompt, ending, expected, letters):
    job = Job(model="m", environment={"use": "a.py:A", "role": role})
    observations = Observations(with_template(letters, template), job)
    text, last = "7<|end|></think>", letters[0].token_to_id(ending)
    before, after = (letters[0].encode(part).ids for part in expected.split("{}"))
    ids = [*before, *text.encode(), *after]
    assert observations.tokens(text, prompt, last, len(ids)) == ids
    assert observations.tokens(text, prompt, last, len(ids) - 1) is None


COUNTER = """
import os, pathlib, time

class Counter:
    def __init__(self, answer):
        self.said = [answer]

    def step(self, response):
        self.said.append(response)
        if response == "die":
            os._exit(1)
        replies = {"stop": None, "long": "x" * 200, "clock": str(time.time())}
        return replies.get(response, str(len(self.said)))

    def close(self):
        pathlib.Path(__file__).with_name("closed-" + self.said[-1]).touch()

def score(response, environment):
    assert response == environment.said[-1]
    return len(environment.said) - 1

def size(args, samples):
    return [len(samples)] * len(samples)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("role", "reward"), [("user", 0), ("tool", 1)])
def test_a_turn_is_reasoning_only_if_its_own_opening_says_so(role, reward, letters, tmp_path):
    """R1's template opens a block after the user's message, and none after a tool's."""
    (tmp_path / "mine.py").write_text("class Tool:\n    def step(self, response): return 'x'")
    environment = {"use": "mine.py:Tool", "max_turns": 2, "role": role}
    given = {"model": "m", "data": {"train": "train.jsonl"}, "environment": environment}
    template = TEMPLATE.removesuffix("<think>") + "{{ '<think>' * (messages[-1].role == 'user') }}"
    run, answers = RunFolder(tmp_path), []
    with_template(letters, template).save_pretrained(run.model)
    write_prompts(run.data, [(ROW, Rendered("A<think>", False, 1))], letters[0])

    async def main():
        server = Server(make_job(given, tmp_path / "job.yaml"), run, 1, answers.append)
        await server.ready()
        await server.answer(Grade(0, 0, 0, first := packed(letters[0], "</think>run<|end|>")))
        before = first + answers[0].tokens
        observed = [(len(first) // 4, len(before) // 4)]
        await server.answer(Grade(0, 0, 0, before + packed(letters[0], "4"), observed=observed))
        await server.close()

    asyncio.run(main())
    assert answers[1].reward == reward and answers[1].busy_seconds > 0


@pytest.mark.slow
def test_episodes(letters, tmp_path):
    (tmp_path / "mine.py").write_text(COUNTER)
    given = {
        "model": "m",
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        "reward": ["mine.py:score", {"use": "mine.py:size", "weight": 0}],
        "environment": {"use": "mine.py:Counter", "max_turns": 3},
        "generation": {"max_new_tokens": 100},
        "batch": {"responses_per_prompt": 3},
        "evaluation": {"responses_per_prompt": 2},
    }
    run, answers = RunFolder(tmp_path), {}
    with_template(letters, TEMPLATE).save_pretrained(run.model)
    for folder in (run.data, run.eval_data):
        write_prompts(folder, [(ROW, Rendered("A", False, 1))], letters[0])

    async def play(server, group, index, *turns):
        tokens, observed, answers[group, index] = b"", [], None
        for turn in turns:
            if turn == "forget":  # as a new server would have
                del server._episodes[group, index]
                continue
            if isinstance(turn, asyncio.Barrier):
                await turn.wait()
                continue
            tokens += packed(letters[0], turn + "<|end|>" * (turn != "cut"))
            await server.answer(
                Grade(group, index, 0, tokens, turn == "cut", group < 0, 0, observed)
            )
            if not isinstance(answer := answers[group, index], Observed):
                return answer
            observed.append((len(tokens) // 4, len(tokens + answer.tokens) // 4))
            tokens += answer.tokens
        return letters[0].decode(array("i", tokens).tolist(), False)

    async def main():
        job = make_job(given, tmp_path / "job.yaml")
        server = Server(job, run, 1, lambda m: answers.update({(m.group, m.index): m}))
        await server.ready()
        assert await play(server, 9, 0, "a") == "a<|end|>\n<|user|>user\n2<|end|>\n<|model|><think>"
        ended = await asyncio.gather(
            play(server, 0, 0, "a", "stop"),
            play(server, 0, 1, "a", "b", "c", "d"),
            play(server, 0, 2, "long", "b"),
            play(server, -1, 0, "a", "cut", "c"),
            play(server, -1, 1, "stop"),
        )
        assert [(g.reward, g.parts["size"]) for g in ended] == [
            (2, 3), (3, 3), (1, 3), (2, 2), (1, 2),
        ]  # fmt: skip
        closed = {path.name for path in tmp_path.glob("closed-*")}
        assert closed == {f"closed-{last}" for last in ("stop", "c", "long", "cut")}

        again, unlike = await asyncio.gather(
            play(server, -2, 0, "a", "b", "forget", "c"),
            play(server, -2, 1, "clock", "forget", "stop"),
        )
        assert again.reward == 3 and "answered differently" in unlike.reason

        pause = asyncio.Barrier(3)
        others = asyncio.gather(
            play(server, 1, 1, "a", pause, pause, "b", "stop"),
            play(server, 1, 2, "clock", pause, pause, "b", "stop"),
        )
        await pause.wait()
        died = await play(server, 1, 0, "die")
        await pause.wait()
        replayed, diverged = await others
        assert replayed == Graded(1, 1, 3, {"score": 3, "size": 1}, replayed.busy_seconds)
        assert isinstance(died, GradingFailed) and "exit code 1" in died.reason
        assert "answered differently" in diverged.reason
        assert list(server._episodes) == [(9, 0)]
        await server.close()

    asyncio.run(asyncio.wait_for(main(), 120))
