"""Rule 8: what a real run listens on, and what a stranger can do there.

The checks of SGLang's server are in test_engines.py, which has one running.
"""

import contextlib
import socket
import stat

import msgspec
import pytest
import zmq
from listeners import is_private, paths_of, ports_of, shows
from support import cli, local_cluster, processes_of, read_lines, wait_for_steps, write_job

from areal_hex.spec.errors import RunError
from areal_hex.spec.run import Attempt, read_record
from areal_hex.wire import addresses
from areal_hex.wire.messages import Hello
from areal_hex.wire.sockets import PART_BYTES, Keys, encode

pytestmark = pytest.mark.slow

HELLO = encode([1, Hello()])
SIGNATURE = b"\xff" + bytes(8) + b"\x7f"
CURVE = SIGNATURE + b"\x03\x01" + b"CURVE".ljust(52, b"\0")
STRANGERS = {
    "noise": bytes(range(256)) * 4096,
    "HTTP": b"GET / HTTP/1.1\r\nHost: localhost\r\n" + b"Accept: */*\r\n" * 4 + b"\r\n",
    "ZeroMQ 1, which has no keys": b"\x02\x00x" + (bytes([len(HELLO) + 1, 0]) + HELLO) * 9,
    "ZeroMQ 2, likewise": SIGNATURE + b"\x01\x05\0\x01x" + (bytes([0, len(HELLO)]) + HELLO) * 9,
    "a handshake of nothing": CURVE + b"\x04\x00",
    "a message before the handshake": CURVE + bytes([0, len(HELLO)]) + HELLO,
    "a handshake that would fill memory": CURVE + b"\x06" + (2 * PART_BYTES).to_bytes(8),
}


def answer_until_closed(port, sent):
    """Raises TimeoutError if the listener keeps the connection."""
    answer = b""
    with socket.create_connection(("127.0.0.1", port), 20) as stranger:  # noqa: SIM117
        with contextlib.suppress(ConnectionError):
            stranger.sendall(sent)
            while more := stranger.recv(4096):
                answer += more
    return answer


def gets_in(port, hub_public, keys):
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger = 0
        if keys:
            client.curve_serverkey = hub_public
            client.curve_publickey, client.curve_secretkey = keys
        refusals = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_DISCONNECTED
        with client.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | refusals) as monitor:
            client.connect(f"tcp://127.0.0.1:{port}")
            assert monitor.poll(20_000)
            event = int.from_bytes(monitor.recv_multipart()[0][:2], "little")
            client.disable_monitor()
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_a_run_lets_no_stranger_in_and_shows_no_key(tmp_path, tiny_model):
    run, placement = tmp_path / "run", {"stages": ["box"], "tp": 1, "dp": 2}
    job = write_job(tmp_path, tiny_model("llama"), steps=10_000, placement=placement)
    cluster = local_cluster(tmp_path, "cpu", gpus=3)
    cli("launch", job, "--cluster", cluster, "--run-dir", run, "--no-wait")
    try:
        wait_for_steps(run, 1)
        (attempt,) = map(Attempt, run.glob("attempts/*"))
        keys, processes = Keys.read(attempt), processes_of(run)
        processes += {process.parent() for process in processes}  # with the node agent
        files = attempt.round_folder.glob("*.address")
        ours = {file.stem: read_record(file, addresses.Address).port for file in files}

        listening = ports_of(processes)
        assert {ip for _, ip, _ in listening} == {"127.0.0.1"}
        assert len(ours) >= 4 and set(ours.values()) <= {port for *_, port in listening}
        others = {process for process, _, port in listening if port not in ours.values()}
        assert all("areal_hex.trainer" in process.cmdline() for process in others)  # gloo
        assert "trainer" not in ours and all(map(is_private, paths_of(processes)))

        for owner, port in ours.items():
            for kind, sent in STRANGERS.items():
                assert len(answer_until_closed(port, sent)) <= len(CURVE), (owner, kind)
            if owner.startswith("controller"):
                assert gets_in(port, keys.hub_public, (keys.role_public, keys.role_secret))
                assert not gets_in(port, keys.hub_public, zmq.curve_keypair())
                assert not gets_in(port, keys.hub_public, None)
        wait_for_steps(run, len(read_lines(run / "metrics.jsonl")) + 4)
        assert all(process.is_running() for process in processes)

        key_file = attempt.path / "keys.json"
        assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
        assert stat.S_IMODE((attempt.round_folder / "trainer.store").stat().st_mode) == 0o700
        secrets = [keys.hub_secret, keys.role_secret]
        secrets += [encoded.strip(b'"') for encoded in map(msgspec.json.encode, secrets)]
        for secret in secrets:
            assert not shows(secret.decode(), processes)
            assert not any(secret.decode() in str(process.environ()) for process in processes)
    finally:
        cli("stop", run, "--now")
    holders = {
        file
        for file in run.rglob("*")
        if file.is_file() and any(secret in file.read_bytes() for secret in secrets)
    }
    assert holders == {key_file}
    assert sum(log.read_text().count("refused weights") for log in run.glob("logs/*.log")) == (
        len(ours) - 2
    )


def test_the_ranks_store_answers_what_nccl_asks_of_it(tmp_path):
    import torch.distributed as dist

    from areal_hex.trainer.store import FolderStore

    stores = [FolderStore(tmp_path / "store", 0.05) for _ in range(2)]
    first, second = (dist.PrefixStore("group", store).clone() for store in stores)
    assert not second.check(["id"])
    with pytest.raises(RunError, match="no trainer rank wrote group/id"):
        second.get("id")
    first.set("id", b"\0\xff")
    assert second.check(["id"]) and second.multi_get(["id"]) == [b"\0\xff"]


def test_silent_strangers_cannot_crowd_a_weight_server(tmp_path, monkeypatch):
    from areal_hex.weights import channel, pieces, serving

    monkeypatch.setenv(addresses.INTERFACE_VARIABLE, "lo")
    monkeypatch.setattr(serving, "MOST_UNPROVEN", 2)
    monkeypatch.setattr(serving, "PATIENCE_SECONDS", 600)
    Keys.create(attempt := Attempt(tmp_path))
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serving.Server(attempt, "g0", pieces.Holding({}), 20))
        stack.callback(server.shutdown)

        def connect():
            return stack.enter_context(socket.create_connection(server.server_address, 20))

        strangers = []
        for _ in range(3):
            strangers.append(connect())
            assert strangers[-1].recv(channel.NONCE_BYTES, socket.MSG_WAITALL)
        assert strangers[0].recv(1) == b""
        ours = channel.Channel(connect(), 20)
        ours.prove(Keys.read(attempt).role_secret, "g0", serving=False)
        assert ours.unpack(serving.GREETING) == (pieces.NOTHING,)
