"""Each role in a network namespace of its own, on a bridge that has no way out. Needs root."""

import contextlib
import os
import shutil
import subprocess

SWITCH = "switch"


def _run(line):
    subprocess.run(line.split(), check=True, timeout=300, stdout=subprocess.DEVNULL)


class Network:
    """A host's name is its role's module and index, as in `rewards-0`."""

    def __init__(self, generators):
        self._stem = f"hex-chaos-{os.getpid()}"
        self._hosts = ["controller-0", "rewards-0", "trainer-0"]
        self._hosts += [f"generator-{index}" for index in range(generators)]
        self._cleanup = contextlib.ExitStack()
        self.prefix = (
            f'ip netns exec "{self._stem}-${{1#areal_hex.}}-$4" env AREAL_HEX_INTERFACE=wire'
        )

    def _ip(self, host, words, program="ip"):
        _run(f"{program} -n {self._stem}-{host} {words}")

    def __enter__(self):
        if not shutil.which("tc"):
            _run("apt-get update")
            _run("apt-get install -y --no-install-recommends iproute2")
        with contextlib.ExitStack() as stack:
            for host in (SWITCH, *self._hosts):
                _run(f"ip netns add {self._stem}-{host}")
                stack.callback(_run, f"ip netns delete {self._stem}-{host}")
            self._ip(SWITCH, "link add hub up type bridge")
            for number, host in enumerate(self._hosts, 1):
                self._plug_in(host, number)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _plug_in(self, host, number):
        self._ip(SWITCH, f"link add {host} up type veth peer name wire netns {self._stem}-{host}")
        self._ip(host, f"link set wire up address 02:00:00:00:00:{number:02}")
        self._ip(host, f"address add 192.0.2.{number}/24 dev wire")
        self._ip(host, "link set lo up")
        # With fixed neighbours a cut is silent, as behind a router: no sender gets an error.
        for other in range(1, len(self._hosts) + 1):
            self._ip(
                host, f"neighbour add 192.0.2.{other} lladdr 02:00:00:00:00:{other:02} dev wire"
            )
        self.heal(host)

    def cut(self, host):
        self._ip(SWITCH, f"link set {host} nomaster")

    def heal(self, host):
        self._ip(SWITCH, f"link set {host} master hub")

    @contextlib.contextmanager
    def partition(self, host):
        self.cut(host)
        yield
        self.heal(host)

    @contextlib.contextmanager
    def slow(self, host, kbit_per_s):
        ends = (SWITCH, host), (host, "wire")
        limit = f"tbf rate {kbit_per_s}kbit burst 4kb latency 300ms"
        for space, device in ends:
            self._ip(space, f"qdisc add dev {device} root {limit}", "tc")
        yield
        for space, device in ends:
            self._ip(space, f"qdisc delete dev {device} root", "tc")
