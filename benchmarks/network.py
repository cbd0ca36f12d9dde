"""Runs a command as MPI ranks, each in a network namespace of its own, behind a slow link.

python -m benchmarks.network RANKS ROUND_TRIP_MS RATE COMMAND ...

RATE is each rank's uplink in tc's spelling, or "none". What a rank sends passes tc's token bucket,
then vde's wirefilter, which delays it, and then a router. It needs iproute2 and vde2, and the right
to open /dev/net/tun. All of it lives in new namespaces, which end with the command.
"""

import os
import shutil
import subprocess
import sys
import time

from gradcomp.planning.units import bits_a_second

MPIRUN_ON_LOOPBACK = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
MPIRUN_ON_LOOPBACK += ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]

_MAC = "02:00:00:00:00:01"  # of every interface, so that none needs ARP
_SETTINGS = {
    "ip_forward": "1",
    "conf/all/rp_filter": "0",  # a rank's packets leave by one interface, and arrive by another
    "conf/default/rp_filter": "0",
    # As on any link that is tuned for a long round trip.
    "tcp_slow_start_after_idle": "0",
    "tcp_rmem": "4096 4194304 16777216",
    "tcp_wmem": "4096 4194304 16777216",
}
_CONFIGURE = "; ".join(
    f"echo {value} > /proc/sys/net/ipv4/{key}" for key, value in _SETTINGS.items()
)


def run(ranks: int, round_trip_ms: float, rate: str, command: list[str]) -> str:
    """Gives what the ranks print."""
    if missing := [name for name in ("ip", "tc", "wirefilter", "mpirun") if not shutil.which(name)]:
        sys.exit(f"{missing[0]} is missing; run: apt-get install iproute2 vde2 openmpi-bin")
    apart = ["unshare", "--net", "--mount", "--map-root-user", "--pid", "--fork", "--kill-child"]
    inside = [sys.executable, "-m", "benchmarks.network", str(ranks), str(round_trip_ms), rate]
    return subprocess.check_output([*apart, "--mount-proc", *inside, *command], text=True)


def run_pair(rate: str, command: list[str], round_trip_ms: float = 0) -> str:
    """As `run`, for two ranks. The rate "loopback" puts both in one namespace, with no limit."""
    if rate != "loopback":
        return run(2, round_trip_ms, rate, command)
    return subprocess.check_output(on_loopback("none", [*MPIRUN_ON_LOOPBACK, *command]), text=True)


def on_loopback(rate: str, command: list[str]) -> list[str]:
    """The command in a namespace of its own, where all traffic together is held to `rate`."""
    throttle = 'tc qdisc add dev lo root tbf rate "$0" burst 512kb latency 100ms'
    script = f'ip link set lo up && {"true" if rate == "none" else throttle} && exec "$@"'
    namespace = ["unshare", "--net", "--map-root-user", "sh", "-c", script, rate]
    return [*namespace, "env", "GLOO_SOCKET_IFNAME=lo", *command]


def _shell(script: str, namespace: str | None = None) -> None:
    entering = ["ip", "netns", "exec", namespace] if namespace else []
    subprocess.run([*entering, "sh", "-ec", script], check=True)


def _connect(rank: int, delay_ms: float, rate: str) -> None:
    host, address = f"rank{rank}", f"10.1.0.{rank + 1}"
    up = f"mtu 1500 txqueuelen 20000 address {_MAC} arp off up"
    _shell(f"ip netns add {host}; ip link add out{rank} type veth peer name downlink netns {host}")
    _shell(_CONFIGURE, host)
    if delay_ms:
        wire = f"vde_plug tap://uplink | wirefilter -d {delay_ms} | vde_plug tap://in{rank}"
        subprocess.Popen(f"sleep inf | ({wire}) >/dev/null 2>&1", shell=True)
        for name in ("uplink", f"in{rank}"):
            deadline = time.monotonic() + 10
            while subprocess.run(["ip", "link", "show", name], capture_output=True).returncode:
                if time.monotonic() > deadline:
                    sys.exit("vde_plug made no interface; can this user open /dev/net/tun?")
        _shell(f"ip link set dev uplink netns {host}")
    else:
        _shell(f"ip link add in{rank} type veth peer name uplink netns {host}")
    _shell(
        f"ip link set in{rank} {up}; ip link set out{rank} {up}; "
        f"ip route add {address} dev out{rank}; ip route add 10.2.0.{rank + 1} dev out{rank}"
    )
    _shell(
        f"ip link set lo up; ip link set dev uplink {up}; ip link set dev downlink {up}; "
        f"ip address add {address}/24 dev uplink; "
        f"ip address add 10.2.0.{rank + 1}/24 dev downlink; "
        "ip route replace 10.1.0.0/24 dev uplink initcwnd 400 initrwnd 400",
        host,
    )
    if rate != "none":
        # What passes in 0.6 ms. With less, the timers of a fast link would fill a core.
        burst = max(8192, round(bits_a_second(rate) / 8 * 0.6e-3))
        _shell(f"tc qdisc add dev uplink root tbf rate {rate} burst {burst} limit 16mb", host)


def _launch(ranks: int, round_trip_ms: float, rate: str, command: list[str]) -> int:
    _shell(f"mount -t tmpfs none /run; ip link set lo up; {_CONFIGURE}")
    # The launcher's own address, which ranks reach with no delay.
    _shell("ip link add launcher type bridge; ip link set launcher up")
    _shell("ip address add 10.2.0.254/32 dev launcher")
    for rank in range(ranks):
        _connect(rank, round_trip_ms / 2, rate)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    mpirun += ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "-np", str(ranks)]
    variables = {
        "OMPI_MCA_btl_tcp_if_include": "uplink",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "PMIX_MCA_ptl_tcp_remote_connections": "1",
        "PMIX_MCA_ptl_tcp_if_include": "launcher",
        "GLOO_SOCKET_IFNAME": "uplink",
        "OMP_NUM_THREADS": "1",
    }
    entering = ["sh", "-c", 'exec ip netns exec rank$OMPI_COMM_WORLD_RANK "$@"', "-"]
    return subprocess.call([*mpirun, *entering, *command], env=os.environ | variables)


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    link = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3], sys.argv[4:]
    if os.getpid() == 1:
        sys.exit(_launch(*link))
    print(run(*link), end="")
