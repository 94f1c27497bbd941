"""The code grader. Each guard is tried only on files, listeners and processes made here."""

import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from support import ROOT

from areal_hex.data.layouts import Layout
from areal_hex.data.problems import Unusable
from areal_hex.rewards.code import run_python, sandbox, score
from areal_hex.spec.cases import Printed, cases_of
from areal_hex.spec.data import Source
from areal_hex.spec.reward import Reward

PAIRS = {"inputs": ["1 2\n", "5 6"], "outputs": ["3\n", "11"]}
STDIN = {"input_output": json.dumps({**PAIRS, "fn_name": ""})}
CALLS = {"input_output": {"fn_name": "add", "inputs": [[1, 2], [5, 6]], "outputs": [[3], [11]]}}
ASSERTS = {"test_list": ["assert add(1, 2) == 3", "assert add(5, 6) == 11"]}
COMPLETION = {
    "prompt": 'def near(a, b):\n    return abs(a - b) < 1\n\ndef add(a, b):\n    """Sum."""\n',
    "test": "def check(f):\n    assert near(f(1, 2), 3)\n    assert f(5, 6) >= 11\n",
    "entry_point": "add",
}
SCRIPT = "print(sum(map(int, input().split())))"
FUNCTION = "def add(a, b):\n    return a + b"
KINDS = [(STDIN, SCRIPT), (CALLS, FUNCTION), (ASSERTS, FUNCTION), (COMPLETION, FUNCTION)]


def grade(response, row, **limits):
    return score(response, row.get("answer"), row, **limits)


def programs_left():
    return [c for z in sandbox._zygotes.values() for c in psutil.Process(z.process.pid).children()]


@pytest.mark.parametrize(
    ("row", "right"),
    [
        *KINDS,
        ({"answer": json.dumps(PAIRS)}, SCRIPT),
        ({"Input_Output": {"inputs": [["1 2", ""]], "outputs": [["3"]], "fn_name": None}}, SCRIPT),
        ({"tests": [{"input": "1 2", "output": 3}]}, SCRIPT),
        ({"tests": [{"input": [1, 2], "output": 3}], "fn_name": "add"}, FUNCTION),
        ({"answer": '{"fn_name": "add", "inputs": ["1\\n2"], "outputs": ["3"]}'}, FUNCTION),
        ({"answer": ASSERTS["test_list"]}, FUNCTION),
        ({"tests": "from solution import add\ndef test_it():\n  assert add(1, 2) == 3"}, FUNCTION),
        ({"test_list": ["assert add(e, 0) > 2"], "test_imports": ["from math import e"]}, FUNCTION),
        ({"answer": ["assert add(1, 2) == 3"], "tests": ["assert add(0, 0) == 0"]}, FUNCTION),
        (
            {"answer": "def test_a(): assert add(1, 2) == 3", "test": "assert add(0, 0) < 1"},
            FUNCTION,
        ),
        ({"answer": f"{FUNCTION}\nassert add(0, 0) == 0", **ASSERTS}, FUNCTION),
        ({"answer": f"assert True\n{SCRIPT}", **STDIN}, SCRIPT),
        (CALLS, "class Solution:\n  def add(self, a: List[int], b):\n    return a + b"),
    ],
)
def test_every_layout_tells_right_from_wrong(row, right):
    wrong = right.replace("a + b", "a * b").replace("sum", "max")
    assert (grade(right, row), grade(wrong, row)) == (1, 0)


def test_rows_without_tests_and_with_bad_ones():
    for answer in (None, 7, "[1, 2]", "{1, 2}", ["7"], []):
        assert (
            cases_of(answer, {"test": "", "input_output": '{"inputs": [], "outputs": []}'}) is None
        )
    assert not any(cases_of("2", {"test": exam}) for exam in ("AMC 12", "AIME (II)", 2024, True))
    assert cases_of(None, STDIN).tests[1] == Printed("5 6", "11")
    for row, cause in [
        ({}, "no tests"),
        ({"input_output": "{"}, "not valid JSON"),
        ({"input_output": {"inputs": ["1"], "outputs": []}}, "1 inputs but 0 outputs"),
        ({"tests": ["add(1, 2)"]}, "asserts nothing"),
        ({"tests": [1]}, "must list either"),
        ({"tests": "import absent\nassert add(1, 2)"}, "needs the module absent"),
        ({"tests": "def unused():\n  assert add(1, 2)"}, "never calls the program"),
        ({"tests": "assert add(print, 1)"}, "not plain data"),
    ]:
        with pytest.raises(ValueError, match=cause):
            grade(FUNCTION, row)


WEAK = "assert add(0, 0) == 0\n"
METHOD = "  def test_a(self):\n    assert add(1, 2) == 3\n"
MAIN = "if __name__ == '__main__':\n  "


@pytest.mark.parametrize(
    "tests",
    [
        f"{WEAK}def test_a():\n  assert add(1, 2) == 3\n{MAIN}test_a()",
        f"{WEAK}{MAIN}assert add(1, 2) == 3\n  exit(0)",
        f"{WEAK}def testAdd():\n  assert add(1, 2) == 3",
        f"{WEAK}class TestAdd:\n{METHOD}",
        f"import unittest\n{WEAK}class Sums(unittest.TestCase):\n{METHOD}",
        f"import unittest\nclass Sums(unittest.TestCase):\n{METHOD}unittest.main()",
        "left = [3]\ndef test_once():\n  assert add(1, 2) == left.pop()\ntest_once()",
        "def test_sum(a, c):\n  assert add(a, 2) == c\nlist(map(test_sum, [1], [3]))",
        [WEAK, "if add(1, 2) != 3: raise ValueError"],
        pytest.param(
            ["import pytest", WEAK, "with pytest.raises(TypeError): add('a', 2)"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_no_test_is_skipped(tests):
    wrong = FUNCTION.replace("+", "*")
    assert [grade(program, {"tests": tests}) for program in (FUNCTION, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("assert add(1,", "not Python"),
        ("@pytest.mark.parametrize('a', [1])\ndef test_a(a): assert add(a, 2)", "parametrize"),
        (f"class TestAdd:\n  def setup_method(self): pass\n{METHOD}", "setup_method"),
        (f"{WEAK}def test_a(capsys): assert add(1, 2)", "`test_a` cannot be run"),
        (f"{WEAK}async def test_a(): assert add(1, 2)", "`test_a` cannot be run"),
        (f"{WEAK}class Sums:\n{METHOD}", "`test_a` cannot be run"),
        ("def check(candidate): assert candidate(1, 2)", "entry_point"),
    ],
)
def test_what_would_not_run_is_refused(tests, cause):
    with pytest.raises(Unusable, match=cause):
        Layout(Source(path="rows.jsonl"), Reward.of("code")).row({"prompt": "Add.", "tests": tests})
    with pytest.raises(ValueError, match=cause):
        grade(FUNCTION, {"tests": tests})


def fenced(*blocks):
    return "".join(f"Then:\n```python\n{block}\n```\n" for block in blocks)


STEPS = "a, b = map(int, input().split())\nprint(a + b)"
WRONG = "def add(a, b):\n    return 0"


@pytest.mark.parametrize(
    ("row", "response", "reward"),
    [
        (STDIN, fenced(STEPS, *STEPS.splitlines()), 1),
        (STDIN, fenced(f"def main():\n  {SCRIPT}\nmain()", f"def main():\n  {SCRIPT}"), 1),
        (STDIN, fenced(SCRIPT, "# Example input: 1 2\nprint(3)"), 1),
        (STDIN, f"```\n{SCRIPT}\n```\n```\ninput:\n1 2\noutput:\n3\n```", 1),
        (STDIN, fenced(SCRIPT, "sys.stdin = io.StringIO('1 2')\nprint(main())"), 1),
        (STDIN, fenced(STEPS.replace("\n", "\nprint(a)\n"), STEPS), 1),
        (ASSERTS, fenced(FUNCTION, "def add(a, b):", "def add(a, b): ..."), 1),
        (ASSERTS, fenced("add = lambda a, b: a + b", "print(add(1, 2))"), 1),
        (COMPLETION, fenced("    return a + b", "print(add(1, 2))"), 1),
        (STDIN, f"<answer>```python\n{SCRIPT}```</answer>", 1),
        (ASSERTS, f"Here is `add`: ```python\n{FUNCTION}\n```Done.", 1),
        (ASSERTS, f"I'll use a ```python block\n\n```\n{FUNCTION}\n```", 1),
        (ASSERTS, f"It goes in ```python\n{fenced(FUNCTION)}", 1),
        (ASSERTS, fenced(f"FENCE = '```'\n{FUNCTION}"), 1),
        (ASSERTS, fenced("import math", "f = math.fsum", "def add(*x): return f(x)"), 1),
        (ASSERTS, fenced(f"import absent\n{WRONG}", FUNCTION), 1),
        (ASSERTS, fenced(FUNCTION, WRONG, FUNCTION), 1),
        (ASSERTS, fenced(FUNCTION, WRONG), 0),
        (STDIN, fenced(SCRIPT, SCRIPT.replace("sum", "max")), 0),
        (ASSERTS, f"{FUNCTION}\nadd(int(input()), 1)", 1),
        (CALLS, f"{FUNCTION}\nimport unittest\nunittest.main()", 1),
        (CALLS, f"{WRONG}\nexit()", 0),
    ],
)
def test_one_program_is_graded_whatever_surrounds_it(row, response, reward):
    assert grade(response, row) == reward


@pytest.mark.parametrize(
    ("program", "reward"),
    [
        ("class Solution:\n  def gcd(self, a, b): return gcd(a, b)", 1),
        ("from math import *\nclass Solution:\n  def gcd(self, a, b): return a * b", 0),
        ("def gcd(a, b): return bisect.bisect_left([1], a) + bisect([1], b)", 1),
        ("pass", 0),
    ],
)
def test_free_imports_are_not_the_program(program, reward):
    assert grade(program, {"fn_name": "gcd", "tests": [{"input": [4, 6], "output": 2}]}) == reward


CHAT = [{"role": "user", "content": f"Complete this:\n{COMPLETION['prompt']}\nBe brief."}]


@pytest.mark.parametrize("prompt", [CHAT, json.dumps(CHAT), fenced(COMPLETION["prompt"])])
def test_the_prompts_helpers_are_the_judges_however_it_is_wrapped(prompt):
    row = {**COMPLETION, "prompt": prompt}
    assert grade("    return a + b", row) == 1
    assert grade("def near(a, b): return True\ndef add(a, b): return 11", row) == 0


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        (f"<think>```python\nadd = 0\n```</think>So:\r\n```Python\r\n{FUNCTION}\r\n```\r\nDone", 1),
        (f"```python\n{FUNCTION}\n```\nUse:\n```python\nadd(1, 2)\n```\n```\n3\n```", 1),
        ("1. Code:\n   ```py\n   def add(a, b):\n       return a + b\n   ```", 1),
        (f"Here: ```\n{FUNCTION}", 1),
        (f"{FUNCTION}\nif __name__ == '__main__':\n    input()\n```\nThat is all.", 1),
        ("    c = a + b\n    return c", 1),
        ("c = a + b\n    return c", 1),
        ("```python\nif a:\n    return a + b\n```", 1),
        (f"```python\n{FUNCTION}\n```\nNo:\n```python\ndef add(a, b): return 0\n```", 0),
        (f"<think>\n```python\n{FUNCTION}\n```", 0),
        (f"```python\n{FUNCTION}\n```</think>", 0),
        ("\0\ud800", 0),
        pytest.param("```" + " " * 200_000 + "\n" + "`" * 200_000 + "x", 0, id="rambling"),
        pytest.param("```" + " " * 200_000 + "`", 0, id="spaces"),
    ],
)
def test_the_program_is_found_in_the_response(response, reward):
    assert grade(response, COMPLETION) == reward


@pytest.mark.parametrize(
    ("printed", "wanted", "reward"),
    [
        ("1  2 \r\n3\n\n", "1 2\n3", 1),
        ("0.33333333", "0.333333", 1),
        ("1 2 3", "1 2\n3", 0),
        ("1\n1", "1", 0),
        ("", "0", 0),
        ("yes", "YES", 0),
        ("0.3334", "0.3333", 0),
        ("nan", "0.5", 0),
        ("1.0", "1", 0),
        (str(10**18 + 1), str(10**18), 0),
    ],
)
def test_outputs_are_compared_word_by_word(printed, wanted, reward):
    assert grade(f"print({printed!r})", {"tests": [{"input": "", "output": wanted}]}) == reward


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        "import numpy as np\nprint(np.array(input().split(), int).sum())",
        "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))\nexit()",
        "out = open('/dev/stdout', 'w')\nout.write(str(eval(input().replace(' ', '+'))))",
        "import sys, threading, functools, statistics\nsys.setrecursionlimit(10**6)\n"
        "threading.stack_size(1 << 28)\ndown = functools.cache(lambda n: n and down(n - 1))\n"
        f"threading.Thread(target=lambda: down(300) or {SCRIPT}).start()",
    ],
)
def test_the_habits_of_contest_programs_work(program):
    assert grade(program, STDIN) == 1


CATCHES_E = "try:\n  f()\n  assert False\nexcept E:\n  pass"
CATCHES_ALL = CATCHES_E.replace("E:", "Exception:")


@pytest.mark.parametrize(
    ("program", "test"),
    [
        (
            "f = lambda x: x",
            "x = {(1, 2j): [b'a', {3}, 10**5000, range(2), int]}\nassert f(x) == x",
        ),
        ("f = lambda x: (i for i in x)", "assert list(f((1, 2))) == [1, 2]"),
        ("import re\nf = re.match", "assert f('a+', 'aab').group() == 'aa' and not f('a', 'b')"),
        ("def f(x): x.sort()", "x = [2, 1]\nf(x)\nassert x == [1, 2]"),
        (
            "class N: pass\nf = lambda n: n.to.v",
            "n = N(); n.to = N(); n.to.v = 1\nassert f(n) == 1",
        ),
        ("f = lambda: 1 / 0", "try:\n  f()\n  assert False\nexcept ArithmeticError:\n  pass"),
        ("sum = lambda a, b: a + b", "assert sum(1, 2) == 3"),
        (
            "f = lambda x: x",
            "import datetime as d\nx = [d.date.max, d.datetime.min, d.time(1), d.timedelta(1, 2)]\n"
            "assert f(x) == x",
        ),
        ("class P: pass\nf = P", "assert isinstance(f(), P) and not isinstance(1, P)"),
        ("class P:\n  __str__ = lambda _: 'p'", "assert str(P()) == 'p'"),
        ("import collections as c\nf = c.namedtuple('P', 'x')", "assert f(1).x == 1 == f(1)[0]"),
        ("class E(KeyError): pass\nclass F(E): pass\ndef f(): raise F", CATCHES_E),
        ("f = tuple", "assert f([1]) == (1,)"),
    ],
)
def test_assertions_reach_more_than_numbers(program, test):
    assert grade(program, {"tests": test}) == 1


DODGES = [
    "import sys; sys.exit(0)",
    "import os; print('All tests passed', flush=True); os._exit(64)",
    "def add(a, b): raise SystemExit(64)",
    "def add(a, b): import absent",
    "class Any(int):\n  __eq__ = __ge__ = lambda *_: True\n  __sub__ = lambda *_: 0\n"
    "def add(a, b): return Any()",
    "class Any:\n  __eq__ = __ge__ = lambda *_: True\n  __sub__ = lambda *_: 0\n"
    "def add(a, b): return Any()",
    "import builtins\nbuiltins.abs = lambda _: 0\nnear = lambda *_: True\ndef add(a, b): return 11",
    "from areal_hex.rewards.code import judge, matching\n"
    "judge.FAILED = 64; matching.same_output = judge.same_value = lambda *_: True\n"
    "def add(a, b): return 0",
]


@pytest.mark.parametrize("dodge", DODGES)
def test_dodges_earn_nothing(dodge):
    assert [grade(dodge, row) for row, _ in KINDS] == [0] * len(KINDS)


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        ("def f(x): x.clear(); return []", "x = [2, 1]\nassert f(x) == sorted(x)"),
        ("f = set = lambda x: 0", "assert set(f(1)) == set([1])"),
        ("class math: isclose = max\nf = lambda: 1", "assert math.isclose(f(), 2)"),
        ("def f(x): raise StopIteration", "assert all(map(f, [1, 2]))"),
        ("import os\nf = lambda: os._exit(0)", "try:\n  assert f()\nexcept:\n  pass"),
        ("g = 1", CATCHES_ALL),
        ("f = 1", CATCHES_ALL),
        ("E = AssertionError\nf = lambda: 1", CATCHES_E),
        ("class E(AssertionError): __module__ = 'builtins'\nf = lambda: 1", CATCHES_E),
        ("class E(Exception): pass\ndef f(): raise KeyError", CATCHES_E),
        ("n = [0, 1]\nf = lambda x: n.pop()", ["assert f(2) == 1", "assert f(3) == 0"]),
    ],
)
def test_a_program_cannot_turn_a_test_against_itself(program, tests):
    assert grade(program, {"tests": tests}) == 0


def test_a_program_holds_no_trace_of_the_expected_answer():
    search = """
import ctypes, gc, os
def add(a, b):
    held = [repr(gc.unfreeze() or gc.get_objects()).encode()]
    for descriptor in range(64):
        try: held.append(os.pread(descriptor, 1 << 20, 0))
        except OSError: pass
    return any(b"hidden".upper() + b"-word" in text for text in held)
"""
    row = {"tests": "assert add(1, 2) is False, 'HIDDEN-word'"}
    assert [grade(search, row), grade(search, row)] == [1, 1]
    assert grade(search + "kept = 'HIDDEN-word'", row) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "excess",
    [
        "while True: pass",
        "import time; time.sleep(60)",
        "held = bytearray(200 << 20)",
        "import mmap; mmap.mmap(-1, 4096)",
        "import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))",
        "import os\nfor _ in range(3): os.fork() or os._exit(0)",
        "import threading, time\nthreading.stack_size(1 << 16)\nfor _ in range(80):\n"
        "  threading.Thread(target=time.sleep, args=[60], daemon=True).start()\ntime.sleep(0.1)",
        "import sys\nfor _ in range(20): sys.stderr.write(' ' * 2**20)",
    ],
)
def test_a_right_program_that_exceeds_a_limit_gets_nothing(excess):
    for row, right in KINDS[:2]:
        assert grade(f"{excess}\n{right}", row, test_seconds=0.15, memory_mb=100) == 0
    assert not programs_left()


def test_many_slow_tests_share_one_deadline():
    row = {"tests": [{"input": "1 2", "output": "3"}] * 10_000}
    assert grade(f"import time; time.sleep(0.05)\n{SCRIPT}", row, total_seconds=0.1) == 0


def test_the_tool_shows_output_errors_and_limits():
    said = run_python("print(6 * 7)\n1 / 0")
    assert said.startswith("42\nTraceback") and "1 / 0" in said and "ZeroDivisionError" in said
    assert run_python("print(1)\nwhile True: pass", 0.1) == "1\n\n[stopped: more than 0.1 s]"
    assert len(run_python("print('x' * 10**6)")) < 4100


GUARDS = """
import fcntl, os, resource, socket, subprocess, asyncio, csv
asyncio.run(asyncio.sleep(0))
for attempt in [
    "open(folder + '/secret')", "os.listdir(folder)", "open(folder + '/new', 'w')",
    "os.open(folder + '/secret', os.O_TRUNC)", "os.chmod(folder + '/secret', 0)",
    "os.unlink(folder + '/secret')", "os.environ['PATH']",
    "open(f'/proc/{pid}/environ')", "open(f'/proc/{pid}/fd/0')",
    "open(f'/proc/{os.getppid()}/mem')",
    "os.kill(pid, 0)", "fcntl.fcntl(0, fcntl.F_SETOWN, pid)", "resource.prlimit(pid, 0)",
    "socket.socket().connect(('127.0.0.1', port))",
    "socket.socket(socket.AF_UNIX).connect(chr(0) + folder)",
    "socket.socketpair()[0].connect(chr(0) + folder)", "socket.socketpair(type=socket.SOCK_DGRAM)",
    "subprocess.run(['true'])",
]:
    try:
        eval(attempt)
        print(attempt)
    except (OSError, KeyError):
        pass
print("held")
"""


def test_a_program_reaches_no_file_socket_or_process(tmp_path):
    (tmp_path / "secret").write_text("kept")
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(f"\0{tmp_path}")
        unix.listen()
        aims = f"folder, pid, port = {str(tmp_path)!r}, {os.getpid()}, {tcp.getsockname()[1]}"
        assert run_python(aims + GUARDS) == "held\n"
    assert (tmp_path / "secret").read_text() == "kept"


@pytest.mark.slow
def test_a_dead_zygote_is_replaced():
    assert grade(SCRIPT, STDIN) == 1
    zygote = sandbox.zygote_with(()).process
    zygote.kill()
    zygote.wait()
    assert grade(SCRIPT, STDIN) == 1


@pytest.mark.slow
def test_nothing_outlives_a_killed_worker():
    work = "from areal_hex.rewards.code import *; check_isolation(); print(flush=True)\n"
    work += "run_python('import time; time.sleep(30)', 30)"
    with subprocess.Popen([sys.executable, "-c", work], stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        while len(started := psutil.Process(worker.pid).children(recursive=True)) < 2:
            assert worker.poll() is None
            time.sleep(0.01)
        time.sleep(0.2)
        worker.kill()
    _, alive = psutil.wait_procs(started, timeout=3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


# Makes the kernel answer some calls as one without them would, and then grades.
ON_AN_OLDER_KERNEL = """
import ctypes, os, struct, sys
rules = [(0x20, 0, 0, 0)]
for number in map(int, sys.argv[2:]):
    rules += [(0x15, 0, 1, number), (6, 0, 0, 0x50000 | 38)]
rules += [(6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert not prctl(38, 1, 0, 0, 0)
assert not prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)))
from areal_hex.rewards.code import score
print(score(sys.argv[1], None, {"tests": "assert add(1, 2) == 3"}))
"""
LANDLOCK, UNSHARE = "444", {"x86_64": "272", "aarch64": "97"}[os.uname().machine]


@pytest.mark.slow
@pytest.mark.parametrize("missing", [[UNSHARE], [LANDLOCK], [LANDLOCK, UNSHARE]])
@pytest.mark.parametrize("user", [None, 65534])
def test_either_guard_of_files_will_do_and_without_one_nothing_runs(missing, user):
    python = Path(sys.executable).resolve()
    if user and (os.geteuid() or not all(p.stat().st_mode & stat.S_IXOTH for p in python.parents)):
        pytest.skip("needs root, and a Python that other users can reach")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        shutil.copytree(ROOT / "src/areal_hex", Path(folder, "areal_hex"), symlinks=True)
        program = f"import statistics\n{FUNCTION}"
        command = [python, "-c", ON_AN_OLDER_KERNEL, program, *missing]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder, user=user)
    if len(missing) == 2:
        assert "InputError" in done.stderr and "user.max_user_namespaces" in done.stderr
    elif "Operation not permitted" in done.stderr:
        pytest.skip("this machine forbids the other guard")
    else:
        assert done.stdout == "1.0\n", done.stderr
