"""A real local run with a spy in each role, and the checks on what it leaves."""

import contextlib
import json
import shlex
import sys
import time
from pathlib import Path

import msgspec
import psutil
from support import (
    LOW_TOKENS,
    all_gone,
    check_history,
    cli,
    cli_json,
    local_cluster,
    write_job,
)

from areal_hex.planner.making import make_plan
from areal_hex.spec.cluster import load_cluster
from areal_hex.spec.job import load_job
from areal_hex.spec.model import load_shape
from areal_hex.spec.run import RunFolder, write_whole
from areal_hex.wire import messages as m
from chaos.spy import fingerprint

INTERPRETER = """#!/bin/sh
[ "$2" = -m ] && [ $# -gt 3 ] || exec {python} "$@"
shift 2
exec {prefix} {python} -P {spy} {notes} "$@"
"""
LOGPROB_TOLERANCE = 1e-3


class Run:
    """`prefix` is shell words before each role's Python. $1 is its module and $4 its index."""

    def __init__(self, folder, model, generators, layout=None, sglang=None, prefix="", **job):
        self.folder, self.notes, self.model = RunFolder(folder / "run"), folder / "notes", model
        self.notes.mkdir(parents=True)
        self._seen = set()

        def interpreter(role):
            paths = {
                "python": (role == "generator" and sglang) or sys.executable,
                "spy": Path(__file__).with_name("spy.py"),
                "notes": self.notes,
            }
            quoted = {key: shlex.quote(str(path)) for key, path in paths.items()}
            (script := folder / role).write_text(INTERPRETER.format(prefix=prefix, **quoted))
            script.chmod(0o700)
            return str(script)

        layout = {"stages": ["box"], "tp": 1, "dp": 1} | (layout or {})
        self.ranks = len(layout["stages"]) * layout["tp"] * layout["dp"]
        python = {r: interpreter(r) for r in ("controller", "generator", "trainer", "reward")}
        engine = "sglang" if sglang else "embedded"
        cluster = local_cluster(folder, "cpu", self.ranks + generators, engine, python=python)
        job = {"reward": LOW_TOKENS, "placement": layout} | job
        self.job = load_job(write_job(folder, model, **job))
        plan = make_plan(self.job, load_cluster(cluster), load_shape(str(model)))
        # The planner gives a tiny model one generator.
        replicas = tuple(
            plan.generators[0].model_copy(update={"devices": (f"box/0/{self.ranks + index}",)})
            for index in range(generators)
        )
        self._plan = folder / "plan.json"
        self._plan.write_text(plan.model_copy(update={"generators": replicas}).to_json())
        self.generators = [m.generator_name(index) for index in range(generators)]

    def __enter__(self):
        cli("launch", self._plan, "--run-dir", self.folder.path, "--no-wait")
        (self.attempt,) = self.folder.attempts()
        self._agent = psutil.Process(self.attempt.launch().owner.pid)
        return self

    def __exit__(self, *_):
        if not self.attempt.outcome():
            cli("stop", self.folder.path, "--now")

    def pace(self, seconds):
        write_whole(self.notes / "pace", str(seconds).encode())

    def said(self, name, kind):
        file = self.notes / f"{name}.jsonl"
        lines = file.read_text().rpartition("\n")[0].splitlines() if file.exists() else []
        return [json.loads(line) for line in lines if f'"kind":"{kind}"' in line]

    def sampled(self, name):
        return (self.notes / f"{name}.sampled").stat().st_size

    def process(self, name):
        """The latest life of a role, if it is still there. Also remembers all that run now."""
        with contextlib.suppress(psutil.NoSuchProcess):
            living = {child.pid: child for child in self._agent.children(recursive=True)}
            self._seen |= {self._agent, *living.values()}
            return next((living.get(s["pid"]) for s in self.said(name, "started")[::-1]), None)
        return None

    def wait(self, condition, what, seconds=180, every=0.1):
        """What `condition` gives, or None once the run has ended."""
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            if self.attempt.outcome():
                return None
            assert time.monotonic() < deadline, f"{self.folder.path}: no {what} in {seconds} s"
            time.sleep(every)
        return result

    def wait_for_step(self, since=0):
        return self.wait(lambda: any(s.time > since for s in self.folder.steps()[-1:]), "step")

    def wait_for_generators(self):
        return self.wait(lambda: all(self.said(g, "swapped") for g in self.generators), "weights")

    def end(self):
        """Its status, once it has ended by itself and left no process."""
        self.process(m.CONTROLLER)
        self.wait(lambda: False, "end", seconds=400)
        path = str(self.folder.path)
        strays = [
            p for p in psutil.process_iter(["cmdline"]) if path in " ".join(p.info["cmdline"] or ())
        ]
        assert all_gone([*self._seen, *strays])
        return cli_json("status", path)

    def finish(self):
        """Rules 1, 2, 3 and 5. Returns how many tokens and weight updates were checked."""
        (self.notes / "pace").unlink(missing_ok=True)
        status, job = self.end(), self.job
        assert (status["state"], status["step"]) == ("finished", job.steps), status["cause"]
        assert (self.folder.final / "config.json").exists()
        check_history(self.folder.path, job.steps, job.batch.prompts, job.max_staleness)
        evaluated = [record.step for record in self.folder.evaluations()]
        assert evaluated == sorted(set(evaluated))
        assert evaluated[-1:] == [job.steps] * bool(job.data.eval)
        swaps = [swap for name in self.generators for swap in self.said(name, "swapped")]
        for swap in swaps:
            assert swap["fingerprint"] == fingerprint(self._weights(swap["round"], swap["version"]))
        return self._check_tokens(), len(swaps)

    def batches(self):
        """All that any round trained on, each with that round and the trainer's version."""
        for file in self.notes.glob("[!.]*.batch"):
            groups = msgspec.msgpack.decode(file.read_bytes(), type=list[m.Group])
            yield *map(int, file.name.split(".")[:2]), groups

    def _weights(self, round_number, version):
        from safetensors.torch import load_file

        files = self.notes.glob(f"{round_number}.{version}.*.weights") if version else None
        stages = map(load_file, files or [self.model / "model.safetensors"])
        return {name: tensor for stage in stages for name, tensor in stage.items()}

    def _check_tokens(self):
        """Plain transformers gives each token its log-probability, at the version that it names."""
        import numpy as np
        import torch
        from tiny import load_reference

        wanted, checked = {}, 0
        for round_number, version, groups in self.batches():
            for group, response in ((g, r) for g in groups for r in g.responses):
                for born in {born for born, _ in response.spans} - {m.OBSERVED}:
                    assert 0 <= version - born <= self.job.max_staleness
                    wanted.setdefault((round_number, born), []).append((group.prompt, response))
        model = load_reference(self.model).requires_grad_(False)
        for (round_number, born), pairs in wanted.items():
            model.load_state_dict(self._weights(round_number, born), strict=False)
            rows = [torch.tensor(np.frombuffer(p + r.tokens, np.int32)).long() for p, r in pairs]
            tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            logits = model(tokens).logits[:, :-1] / self.job.generation.temperature
            logprobs = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0].numpy()
            for (prompt, response), row in zip(pairs, logprobs, strict=True):
                expected = row[len(prompt) // 4 - 1 :][: response.length]
                own = np.repeat(*zip(*response.spans, strict=True)) == born
                gap = abs(np.frombuffer(response.logprobs, np.float32) - expected)[own]
                assert gap.max(initial=0) < LOGPROB_TOLERANCE, (round_number, born, gap)
                checked += len(gap)
        return checked
