"""Processor time for each part of a weight update, as gigabytes of weights a second on one core."""

import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
import zmq

from areal_hex.spec.run import Attempt
from areal_hex.weights.changes import apply_changes, find_changes
from areal_hex.weights.flat import bits, digest
from areal_hex.weights.pieces import PIECE_BYTES, Holding, Piece, cut
from areal_hex.weights.pulling import Puller
from areal_hex.weights.serving import Server, stage_name
from areal_hex.wire.addresses import INTERFACE_VARIABLE
from areal_hex.wire.sockets import Keys

WEIGHTS = torch.ones(2**27, dtype=torch.bfloat16)


def rate(work, size=WEIGHTS.nbytes):
    """The best of three, over all threads of this process."""
    seconds = []
    for _ in range(3):
        began = time.process_time()
        work()
        seconds.append(time.process_time() - began)
    return f"{size / 1e9 / min(seconds):5.2f} GB/s"


def over_our_sockets(attempt):
    Keys.create(attempt)
    source, target = (Holding({0: cut(bits(w), 1)}) for w in (WEIGHTS, WEIGHTS.clone()))
    Server(attempt, stage_name(0), source, 60)
    puller = Puller(attempt, target, [], 60)

    def update():
        version = source.complete + 1
        for key, piece in source.pieces.items():
            source.put(key, Piece(piece.values, version))
        puller.pull(version)

    return rate(update)


def over_curve():
    server, client = (zmq.Context.instance().socket(zmq.PAIR) for _ in range(2))
    client.curve_serverkey, server.curve_secretkey = zmq.curve_keypair()
    client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
    server.curve_server = True
    client.connect(f"tcp://127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}")
    parts = cut(bits(WEIGHTS), 1)

    def update():
        threading.Thread(target=lambda: [server.send(part, copy=False) for part in parts]).start()
        for _ in parts:
            client.recv(copy=False)

    return rate(update)


def changes_at(lr, dtype):
    """Made-up master weights of deviation 0.02, each moved by a normal step of half the lr."""
    masters = 0.02 * torch.randn(PIECE_BYTES // 2)
    old, new = (
        bits((masters + step).to(dtype)) for step in (0, lr / 2 * torch.randn_like(masters))
    )
    changes = find_changes(old, new, 1)
    finding = rate(lambda: find_changes(old, new, 1), PIECE_BYTES)
    applying = rate(lambda: apply_changes(old.copy(), changes), PIECE_BYTES)
    return (
        f"{np.mean(old != new):5.1%} change, {len(changes) / PIECE_BYTES:5.1%} of the bytes; "
        f"finding {finding}, applying {applying}"
    )


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ[INTERFACE_VARIABLE] = "lo"
    copy = WEIGHTS.clone()
    print("copying              ", rate(lambda: copy.copy_(WEIGHTS)))
    print("digests              ", rate(lambda: digest(WEIGHTS)))
    with tempfile.TemporaryDirectory() as folder:
        print("whole, both ends     ", over_our_sockets(Attempt(Path(folder))))
    print("the same under CURVE ", over_curve())
    for dtype in (torch.bfloat16, torch.float16):
        for lr in (1e-6, 2e-5, 1e-4):
            print(f"{dtype} at lr {lr:.0e}:", changes_at(lr, dtype))


if __name__ == "__main__":
    main()
