"""Give this rank its device and threads, and join it to the others."""

import os
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from accelerate import PartialState
from accelerate.utils import check_cuda_p2p_ib_support
from torch.distributed import PrefixStore, distributed_c10d

from exp.config.deepspeed import check_deepspeed
from exp.config.schema import HardwareConfig
from exp.config.trainer import USUAL_TIMEOUT
from exp.models.sharding import start_deepspeed
from exp.rollout.link import Link
from exp.worker.watched import AS_LONG_AS_IT_TAKES


@contextmanager
def joined(hardware: HardwareConfig, rank: int, timeout: timedelta) -> Iterator[tuple[torch.device, Link | None]]:
    """With `hardware.samplers`, the libraries are shown a run of the trainers alone, or of one sampler alone."""
    if not hardware.samplers:
        yield join(hardware, timeout), None
        return
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = PrefixStore(f"exp/{attempt}/link", next(torch.distributed.rendezvous("env://", timeout=timeout))[0])
    started_as = {name: os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if hardware.nodes == 1 else ():
        os.environ.setdefault(name, socket.if_indextoname(1))  # the loopback
    try:
        if rank < hardware.world_size:
            os.environ["WORLD_SIZE"] = str(hardware.world_size)
            device = join(hardware, timeout)
        else:
            device, timeout = _stand_alone(hardware), AS_LONG_AS_IT_TAKES  # it is idle while the trainers are busy
        yield device, Link(store, hardware, rank, device, timeout)
    finally:
        os.environ.update(started_as)


def _stand_alone(hardware: HardwareConfig) -> torch.device:
    local_rank = int(os.environ["LOCAL_RANK"])
    os.environ.update(RANK="0", WORLD_SIZE="1")
    device = join(HardwareConfig(device=hardware.device, threads=_threads(hardware)))
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", local_rank))
    return device


def join(hardware: HardwareConfig, timeout: timedelta = USUAL_TIMEOUT) -> torch.device:
    """`timeout` is how long a rank waits for the others, here and in every later collective."""
    on_cpu = hardware.device == "cpu"
    if hardware.world_size == 1 and not hardware.deepspeed.is_on:
        os.environ.pop("LOCAL_RANK", None)  # torchrun may have started us, but there is nobody to talk to
    if not on_cpu and not check_cuda_p2p_ib_support():
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")  # consumer cards lack both
    if "LOCAL_RANK" in os.environ:
        # A new group has torch's default and not the first group's, and DeepSpeed makes its own without asking.
        distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = timeout
    if hardware.deepspeed.is_on:
        check_deepspeed(hardware.deepspeed)
        start_deepspeed(on_cpu, timeout)
    device: torch.device = PartialState(cpu=on_cpu, timeout=timeout).device
    if threads := _threads(hardware):
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # or accelerate chooses again
    if on_cpu:
        return torch.device("cpu")
    return torch.device("cuda", device.index or 0)


def leave() -> None:
    # A lone process may go on to another run, whose vLLM would take up this one's groups after they are gone.
    if (vllm := sys.modules.get("vllm.distributed.parallel_state")) and PartialState().num_processes == 1:
        vllm.destroy_model_parallel()
        vllm.destroy_distributed_environment()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def describe(hardware: HardwareConfig, device: torch.device) -> str:
    kind = f"CPU ({torch.get_num_threads()} threads)" if device.type == "cpu" else torch.cuda.get_device_name(device)
    return hardware.describe(kind)


def _threads(hardware: HardwareConfig) -> int | None:
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", 0))  # SLURM may not confine us to them
    if hardware.threads or ((hardware.processes or 1) == 1 and not granted):
        return hardware.threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, granted or cores) // (hardware.processes or 1))


def peak_memory_gb(device: torch.device) -> float:
    in_ram = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return round((torch.cuda.max_memory_reserved(device) if device.type == "cuda" else in_ram) / 1e9, 2)
