"""Weight updates: exact changes, relays that fail, and rules 5, 7 and 8 on their sockets."""

import asyncio
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import wait_until

from areal_hex.generator.updates import Updater
from areal_hex.spec.architecture import Architecture
from areal_hex.spec.cluster import Node
from areal_hex.spec.errors import RunError
from areal_hex.spec.run import Attempt
from areal_hex.weights import channel, pieces, serving
from areal_hex.weights.changes import apply_changes, find_changes
from areal_hex.weights.flat import FlatWeights, bits, digest, size_of
from areal_hex.weights.pieces import Holding, cut
from areal_hex.weights.pulling import Puller
from areal_hex.weights.routes import DEPUTIES, relays_of
from areal_hex.weights.serving import Server, stage_name
from areal_hex.weights.snapshots import Snapshots
from areal_hex.wire import addresses
from areal_hex.wire.messages import Synced
from areal_hex.wire.sockets import Keys

SHAPES = {"table": (300, 100), "norm": (7,), "matrix": (100, 500)}
WHOLE = 2 * size_of(SHAPES) + 8 * len(SHAPES)


@given(
    st.integers(0, 2**32), st.integers(1, 5000), st.floats(0, 1), st.sampled_from([1, 300, 2**15])
)
def test_changes_are_exact_for_any_bits(seed, size, share, reach):
    random = np.random.default_rng(seed)
    old = random.integers(0, 2**16, size, np.uint16)  # NaNs, infinities and both zeros too
    steps = random.integers(-reach, reach + 1, size) * (random.random(size) < share**2)
    new = old + steps.astype(np.uint16)
    if changes := find_changes(old, new, 1):
        apply_changes(old, changes)
        assert (old == new).all() and len(changes) < new.nbytes
    else:
        assert 5 * np.count_nonzero(steps) + 40 > new.nbytes


def test_changes_span_a_whole_piece_and_stop_at_their_share():
    old = np.zeros(pieces.PIECE_BYTES // 2, np.uint16)
    new = old.copy()
    new[[0, -1]] = 0x8000, 1
    assert find_changes(old, new, 1 / len(old)) is None
    changes = find_changes(old, new, 2 / len(old))
    for values, offered in [
        (old[:-1], changes),
        (old[:1], changes),
        (old, changes[:-9]),
        (old, b"\1\0\0\0?!" * 3),
    ]:
        with pytest.raises(ValueError):
            apply_changes(values, offered)
    assert not old.any()
    apply_changes(old, changes)
    assert (old == new).all()


def test_one_generator_a_pool_goes_to_the_trainer_whichever_fail():
    nodes = [
        Node(pool, n)
        for pool, count in (("a", 64), ("b", 1))
        for n in range(count)
        for _ in range(8)
    ]
    relays = [relays_of(nodes, index) for index in range(len(nodes))]
    firsts = [mine[0] for mine in relays if mine]
    assert max(map(firsts.count, firsts)) == 4
    assert (
        sum(nodes[mine[0]] != node for node, mine in zip(nodes, relays, strict=True) if mine) == 63
    )
    random = np.random.default_rng(0)
    for down in [set(), {0, 512}, *({*random.choice(24, DEPUTIES - 1)} for _ in range(20))]:
        live = set(range(len(nodes))) - down
        source = {i: next((r for r in relays[i] if r in live), None) for i in live}
        assert sorted(nodes[i].pool for i in live if source[i] is None) == ["a", "b"]
        for index in live:  # no circle, and a short way
            hops = 0
            while (index := source[index]) is not None:
                assert (hops := hops + 1) < 12


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    monkeypatch.setenv(addresses.INTERFACE_VARIABLE, "lo")
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4096)
    Keys.create(Attempt(tmp_path))
    return Attempt(tmp_path)


class Trainer:
    """Each step moves one value in fifty to its neighbour."""

    def __init__(self, attempt, most_changed=0.5, shapes=SHAPES, stage=0):
        torch.manual_seed(stage)
        self.weights = FlatWeights(shapes, torch.randn(size_of(shapes)).bfloat16())
        self.snapshots, self.version = Snapshots(stage, shapes, torch.bfloat16, most_changed), -1
        self.server = Server(attempt, stage_name(stage), self.snapshots.holding, 30)

    def publish(self, steps=1):
        for _ in range(steps):
            self.version += 1
            if self.version:
                bits(self.weights.buffer)[torch.rand(len(self.weights.buffer)).numpy() < 0.02] += 1
            self.snapshots.take(
                self.version, ((name, self.weights[name]) for name in self.weights.shapes)
            )
        self.snapshots.finish()
        return self.version


class Generator:
    def __init__(self, attempt, name, relays=(), seconds=30):
        self.values = np.zeros(size_of(SHAPES), np.uint16)
        self.parts = cut(self.values, len(SHAPES))
        self.holding = Holding({0: self.parts})
        self.puller = Puller(attempt, self.holding, list(relays), seconds)
        self.server = Server(attempt, name, self.holding, seconds)

    def follow(self, trainer, version=None):
        """The bytes that it took to get the trainer's weights."""
        assert self.puller.pull(trainer.version if version is None else version) == trainer.version
        assert (self.values == bits(trainer.weights.buffer)).all()
        assert self.parts[-1].tolist() == [digest(trainer.weights[name]) for name in SHAPES]
        return self.puller.meter.bytes


@pytest.fixture
def sending(monkeypatch):
    """Calls what a test puts under a server's port before each of its sends, with the data."""
    hooks, send = {}, channel.Channel.send

    def hooked(self, data):
        hooks.get(self._socket.getsockname()[1], id)(memoryview(data))
        send(self, data)

    monkeypatch.setattr(channel.Channel, "send", hooked)
    return lambda role, hook: hooks.update({role.server.server_address[1]: hook})


def pool_of(attempt, count):
    nodes = [Node("pool", index // 2) for index in range(count)]
    return [
        Generator(attempt, f"g{i}", (f"g{r}" for r in relays_of(nodes, i))) for i in range(count)
    ]


def all_follow(generators, trainer):
    with ThreadPoolExecutor(len(generators)) as threads:
        return list(threads.map(lambda generator: generator.follow(trainer), generators))


def test_changes_leave_the_trainer_once_and_a_latecomer_gets_the_newest_whole(attempt, sending):
    trainer, pool, sent = Trainer(attempt), pool_of(attempt, 6), []
    sending(trainer, lambda data: sent.append(data.nbytes))
    trainer.publish()
    assert all_follow(pool, trainer) == [WHOLE] * 6
    assert WHOLE < sum(sent) < 1.1 * WHOLE
    for _ in range(2):
        sent.clear()
        trainer.publish()
        (size,) = set(all_follow(pool[:5], trainer))
        assert size < WHOLE / 20 and size < sum(sent) < 2 * size
    sent.clear()
    assert pool[5].follow(trainer, version=1) == WHOLE and not sent


@pytest.mark.parametrize("most_changed", [0, 0.5])
def test_a_piece_that_is_overwritten_as_it_is_sent_is_not_taken(most_changed, attempt, sending):
    trainer, generator = Trainer(attempt, most_changed), Generator(attempt, "g0")
    trainer.publish()
    first = [None]
    sending(
        trainer,
        lambda data: data.nbytes == 4096 and first and not first.clear() and trainer.publish(2),
    )
    assert generator.puller.pull(0) in (1, 2)
    wait_until(lambda: trainer.snapshots.holding.complete == 2)
    generator.follow(trainer)


RELAY = """
import sys, numpy as np
from pathlib import Path
from areal_hex.spec.run import Attempt
from areal_hex.weights import pieces, pulling, serving
pieces.PIECE_BYTES, attempt = 4096, Attempt(Path(sys.argv[1]))
holding = pieces.Holding({0: pieces.cut(np.zeros(int(sys.argv[2]), np.uint16), 3)})
serving.Server(attempt, "g0", holding, 30)
for line in sys.stdin:
    print(pulling.Puller(attempt, holding, [], 30).pull(int(line)), flush=True)
"""


@pytest.mark.slow
def test_the_others_go_round_a_relay_that_is_stopped_behind_or_dead(
    attempt, sending, caplog, monkeypatch
):
    monkeypatch.setattr(serving, "PATIENCE_SECONDS", 1)
    trainer, (_, *others), sent = Trainer(attempt), pool_of(attempt, 4), []
    sending(trainer, lambda data: sent.append(data.nbytes))
    command = [sys.executable, "-c", RELAY, attempt.path, str(size_of(SHAPES))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as relay:
        try:
            relay.stdin.write(b"%d\n" % trainer.publish())
            assert relay.stdout.readline() == b"0\n"
            assert all_follow(others, trainer) == [WHOLE] * 3 and not caplog.text
            for sign, cause in [
                (signal.SIGSTOP, "silent"),
                (signal.SIGCONT, "fallen behind"),
                (signal.SIGKILL, "[Errno"),
            ]:
                relay.send_signal(sign)
                sent.clear()
                trainer.publish()
                (size,) = set(all_follow(others, trainer))
                assert size < sum(sent) < 2 * size < WHOLE / 10
                assert "going round g0" in caplog.text and cause in caplog.text
        finally:
            relay.kill()


@pytest.mark.slow
@pytest.mark.parametrize("slow", ["relay", "link"])
def test_a_slow_relay_is_left_but_a_slow_link_is_crossed_once(
    slow, attempt, sending, caplog, monkeypatch
):
    monkeypatch.setattr(serving, "PATIENCE_SECONDS", 1)
    trainer, (relay, other), sent = Trainer(attempt), pool_of(attempt, 2), []
    trainer.publish()

    def crawl(data):
        sent.append(data.nbytes)
        time.sleep(0.5 * (data.nbytes > 100))

    sending(relay if slow == "relay" else trainer, crawl)
    all_follow([relay, other], trainer)
    assert ("going round g0: trainer is much faster" in caplog.text) == (slow == "relay")
    assert sum(sent) < (0.9 if slow == "relay" else 1.1) * WHOLE


def test_a_reader_that_stalls_does_not_hold_the_trainer(attempt, sending):
    trainer, generator = Trainer(attempt, 0), Generator(attempt, "g0")
    trainer.publish()
    stalled = []
    sending(
        trainer,
        lambda data: (
            data.nbytes > 100
            and (stalled.append(1), wait_until(lambda: trainer.snapshots.holding.complete == 3, 30))
        ),
    )
    with ThreadPoolExecutor() as threads:
        pulling = threads.submit(generator.puller.pull, 0)
        wait_until(lambda: stalled, 30)
        trainer.publish(3)
        assert pulling.result() == 3
    generator.follow(trainer)


def test_a_generator_names_the_stage_that_is_missing(attempt, monkeypatch):
    monkeypatch.setattr(serving, "PATIENCE_SECONDS", 0.3)
    generator = Generator(attempt, "g1", ["g0"], seconds=0.1)
    with pytest.raises(RunError, match=r"version 0 came from trainer-stage-0 .*has not started"):
        generator.puller.pull(0)
    Trainer(attempt)
    with pytest.raises(RunError, match=r"version 0 came from trainer-stage-0 for 0.1 s"):
        generator.puller.pull(0)


def test_weights_go_only_to_and_come_only_from_the_runs_key(attempt, tmp_path, caplog):
    trainer, other = Trainer(attempt), Attempt(tmp_path / "other")
    trainer.publish()
    assert trainer.server.server_address[0] == "127.0.0.1"
    other.path.mkdir()
    Keys.create(other)
    shutil.copytree(attempt.round_folder, other.round_folder)
    stranger = Generator(other, "g0", seconds=0.05)
    with pytest.raises(RunError, match="closed the connection"):
        stranger.puller.pull(0)
    assert not stranger.values.any() and "does not have this run's key" in caplog.text

    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours = channel.Channel(socket.create_connection(listener.getsockname()), 5)
        listener.accept()[0].sendall(bytes(64))
        with pytest.raises(OSError):
            ours.prove(b"key", "g0", serving=False)


MODEL = Architecture(
    model_type="qwen2",
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=2,
    vocab_size=50,
    max_position_embeddings=64,
    tie_word_embeddings=True,
)


@pytest.mark.parametrize("start", ["folder", "other folder", "checkpoint"])
def test_version_0_comes_from_the_folder_and_is_checked_later(start, attempt):
    layers, shapes = [range(1), range(1, 2)], MODEL.tensors()
    stages = [Trainer(attempt, shapes=MODEL.tensors(own), stage=n) for n, own in enumerate(layers)]
    stored = {name: s.weights[name].float() for s in stages for name in s.weights.shapes}
    stored["model.norm.weight"] += start == "other folder"
    save_file(stored | {"lm_head.weight": torch.ones(1)}, attempt.path / "model.safetensors")
    staged = FlatWeights(shapes, torch.zeros(size_of(shapes), dtype=torch.bfloat16))

    async def swap(version, digests):
        staged.verify(digests)
        assert (start != "other folder") == torch.equal(
            staged.buffer, torch.cat([s.weights.buffer for s in stages])
        )
        return 0.5

    plan = SimpleNamespace(
        shape=MODEL,
        trainer=SimpleNamespace(layer_ranges=layers),
        generators=[SimpleNamespace(devices=["a/0/0"])],
        numbered={0: None},
    )
    run = SimpleNamespace(
        saved_checkpoints=lambda: start == "checkpoint",
        info=SimpleNamespace(model_folder=attempt.path),
    )
    job = SimpleNamespace(timeouts=SimpleNamespace(stall_seconds=30))
    context = SimpleNamespace(
        attempt=attempt, index=0, plan=plan, run=run, job=job, stall_seconds=30
    )

    async def follow():
        said = asyncio.Queue()
        updater = Updater(context, SimpleNamespace(staged=staged, swap=swap), said.put_nowait)
        async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
            running = tasks.create_task(updater.run())
            if start != "checkpoint":
                assert await said.get() == Synced(0, 0.5, verified=False)
            for steps, version in (1, 0), (1, 1), (2, 3):
                for stage in stages:
                    stage.publish(steps)
                updater.want(version - steps + 1)
                swapped = version or start == "checkpoint"
                assert await said.get() == Synced(version, 0.5 if swapped else 0)
            running.cancel()

    if start != "other folder":
        return asyncio.run(follow())
    with pytest.raises(ExceptionGroup) as failure:
        asyncio.run(follow())
    assert failure.group_contains(RunError, match="in 1 of 26 tensors: model.norm.weight")
    return None
