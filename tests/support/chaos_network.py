"""A fault for `make chaos`: two nodes in network namespaces of their own, one of them sampling, lose their link."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

from chaos_jobs import LIMITS, STEPS, holding, settings, uninterrupted
from exp.runs.files import last_row
from harness import PYTHONPATH, assert_same_run, finish, start

SAMPLING_APART = ["hardware.samplers=1", "algo.lag=1", "hardware.threads=1"]
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # the namespaces have no route to anything else
SHORT_CUT = 10  # seconds


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


@contextmanager
def two_nodes():
    nodes = [f"exp-chaos-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as undo:
        for node in nodes:
            ip("netns", "add", node)
            undo.callback(ip, "netns", "delete", node)  # and with it, the link
        ip("-n", nodes[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", nodes[1])
        for node, address in zip(nodes, ADDRESSES, strict=True):
            ip("-n", node, "address", "add", f"{address}/30", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", node, "link", "set", device, "up")
        yield nodes


@contextmanager
def running_on(nodes, *arguments):
    """The user's own torchrun, on each."""
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "GLOO_SOCKET_IFNAME": "wire"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master_addr={ADDRESSES[0]}"]
    launchers = [["ip", "netns", "exec", node, *torchrun, f"--node_rank={n}"] for n, node in enumerate(nodes)]
    processes = [start(*arguments, launcher=launcher, env=environment) for launcher in launchers]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate()


def cut_link(home, draw):
    try:
        if os.geteuid() or not shutil.which("ip"):
            raise PermissionError("it needs root, and iproute2")
        nodes = (undo := ExitStack()).enter_context(two_nodes())
    except (PermissionError, subprocess.CalledProcessError) as error:
        print(f"  skipped: no network namespaces ({getattr(error, 'stderr', error)})", file=sys.stderr)
        return
    with undo:
        yield from _cut_twice(home, nodes, draw.randint(1, 2), draw.randint(4, STEPS - 1))


def _cut_twice(home, nodes, first, second):
    whole, folder = uninterrupted(home, *SAMPLING_APART), home / "two-nodes"
    command = [*settings(home), *SAMPLING_APART, *LIMITS, f"run_dir={folder}"]

    def set_link(state):
        ip("-n", nodes[1], "link", "set", "wire", state)

    with ExitStack() as ending:
        with holding(home, "step", first) as held:
            processes = ending.enter_context(running_on(nodes, *command))
            held(0)
            set_link("down")
        with holding(home, "step", second) as held:
            time.sleep(SHORT_CUT)
            assert last_row(folder / "metrics.jsonl").get("step", 0) <= first + 1, "it didn't need the link"
            set_link("up")
            held(0)
            set_link("down")
        results = [finish(process) for process in processes]
    assert all(result.returncode for result in results), results
    assert "No rank made progress" in results[0].stdout + results[0].stderr, results[0]
    assert not any(subprocess.check_output(["ip", "netns", "pids", node]) for node in nodes)
    set_link("up")
    with running_on(nodes, *command) as processes:
        results = [finish(process) for process in processes]
    assert not any(result.returncode for result in results), results
    assert "from step" in results[0].stdout, results[0].stdout
    assert_same_run(folder, whole)
    yield f"link cut for {SHORT_CUT} s in step {first}: went on; for good in step {second}: stopped, resumed, identical"


FAULTS = {"cut-link": cut_link}
