"""Match the configured hardware with what this machine has."""

import os
import re
from dataclasses import dataclass

from exp.config.schema import HardwareConfig
from exp.errors import UserError

_CUDA_TARGET = re.compile(r"(?P<kind>sm|compute)_(?P<major>\d+)(?P<minor>\d)(?P<suffix>[af]?)")


_ISA_WITH_BF16 = re.compile("ALL|DEFAULT|BF16|FP16|AMX|AVX10", re.IGNORECASE)


@dataclass(frozen=True)
class Cpu:
    bf16: bool = False  # in its own instructions: emulated, it is slower than float32
    onednn: bool = False  # whether oneDNN has quick float32 kernels for it


@dataclass(frozen=True)
class Machine:
    gpus: int
    bf16: bool
    started_as: tuple[int, int] | None = None  # (nodes, processes on each), when the user's torchrun started us
    capabilities: tuple[tuple[int, int], ...] = ()  # of each GPU, where they can be looked at
    built_for: tuple[str, ...] = ()  # torch's kernels, such as sm_80
    cpu: Cpu = Cpu()
    gpu_bytes: int | None = None  # of the smallest GPU, where they can be looked at

    def has_bf16(self, processes: int) -> bool:
        return self.bf16 and all(major >= 8 for major, _ in self.capabilities[:processes])

    def lack_of_kernels(self, processes: int) -> str | None:
        """torch only warns of it, and fails at the first kernel. A build for ROCm names its targets otherwise."""
        targets = [target for name in self.built_for if (target := _CUDA_TARGET.fullmatch(name))]
        for index, (major, minor) in enumerate(self.capabilities[:processes]):
            if targets and not any(_runs_on(target, major, minor) for target in targets):
                cuda = "CUDA 12.6" if major < 8 else "a newer CUDA"
                return (
                    f"PyTorch has no kernels for GPU {index}, of compute capability {major}.{minor}. It was built for "
                    f"{', '.join(self.built_for)}. Install torch's build for {cuda}, or leave that GPU out of "
                    "CUDA_VISIBLE_DEVICES."
                )
        return None


def _runs_on(target: re.Match[str], major: int, minor: int) -> bool:
    """Machine code serves the later GPUs of its generation, and the driver compiles PTX for any later GPU."""
    built, own = (int(target["major"]), int(target["minor"])), (major, minor)
    if target["suffix"] == "a":  # uses what only that GPU has
        return own == built
    return own >= built and (major == built[0] or (target["kind"] == "compute" and not target["suffix"]))


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def this_machine() -> Machine:
    import torch

    capabilities = tuple(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    bf16 = bool(capabilities) and capabilities[0][0] >= 8
    sizes = (torch.cuda.get_device_properties(index).total_memory for index in range(len(capabilities)))
    built_for = tuple(torch.cuda.get_arch_list())
    return Machine(
        len(capabilities), bf16, _started_as(), capabilities, built_for, this_cpu(), min(sizes, default=None)
    )


def this_cpu() -> Cpu:
    """What oneDNN may use of it, which its own variable can limit."""
    import torch

    has, has_onednn = torch.cpu.get_capabilities().get, torch.backends.mkldnn.is_available()
    allows_bf16 = _ISA_WITH_BF16.search(os.environ.get("ONEDNN_MAX_CPU_ISA") or "ALL")
    bf16 = has_onednn and allows_bf16 and (has("avx512_bf16") or has("amx_bf16"))
    return Cpu(bool(bf16), bool(has_onednn and has("avx2")))


def _started_as() -> tuple[int, int] | None:
    if not under_torchrun():
        return None
    world = int(os.environ["WORLD_SIZE"])
    local = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    return world // local, local


def declared_machine(hardware: HardwareConfig) -> Machine:
    """The machine that `hardware` describes, for a run that will not start here."""
    if hardware.device == "auto":
        return this_machine()
    if hardware.device == "cuda" and (hardware.processes is None or hardware.bf16 is None):
        raise UserError("The GPUs can't be looked at from here. Set hardware.processes and hardware.bf16.")
    processes = hardware.processes or hardware.fewest_processes
    if hardware.device == "cpu":
        return Machine(0, False, (hardware.nodes, processes), cpu=this_cpu())
    return Machine(processes, bool(hardware.bf16), (hardware.nodes, processes))


def resolve_hardware(wanted: HardwareConfig, machine: Machine) -> HardwareConfig:
    """`wanted` with nothing left on auto."""
    device = wanted.device if wanted.device != "auto" else "cuda" if machine.gpus else "cpu"
    nodes, processes = machine.started_as or (
        wanted.nodes,
        wanted.processes or (device == "cuda" and machine.gpus) or wanted.fewest_processes,
    )
    if device == "cuda":
        _check_gpus(wanted, processes, machine)
    if (wanted.processes or processes) != processes or wanted.nodes not in (1, nodes):
        raise UserError(
            f"torchrun started {nodes} x {processes} processes, but hardware asks for {wanted.nodes} x "
            f"{wanted.processes or processes}. Set hardware.nodes={nodes} hardware.processes={processes}."
        )
    if nodes > 1 and not machine.started_as:
        raise UserError(
            f"hardware.nodes={nodes} needs launcher=slurm, or the command on every node: torchrun --nnodes={nodes} "
            "... -m exp.run (see launch/multi_node.sh). For this node alone, set hardware.nodes=1."
        )
    if wanted.samplers >= nodes * processes:
        raise UserError(
            f"hardware.samplers={wanted.samplers} leaves nothing to train on, since the run has {nodes} x {processes} "
            "processes in all. Lower it, or raise hardware.processes or hardware.nodes."
        )
    has_bf16 = machine.has_bf16(processes) if device == "cuda" else machine.cpu.bf16
    bf16 = has_bf16 if wanted.bf16 is None else wanted.bf16
    onednn = device == "cpu" and (machine.cpu.onednn if wanted.onednn is None else wanted.onednn)
    settled = {"device": device, "nodes": nodes, "processes": processes, "bf16": bf16, "onednn": onednn}
    return wanted.model_copy(update=settled)


def _check_gpus(wanted: HardwareConfig, processes: int, machine: Machine) -> None:
    if processes > machine.gpus:
        ways = [
            "  hardware=auto    use what this machine has",
            f"  hardware.processes={machine.gpus}    keep the other settings, on fewer GPUs"
            if machine.gpus
            else "  hardware=cpu hardware.processes=2 hardware/deepspeed=zero3    try sharded training on the CPU",
            "  launcher=slurm    submit it to a cluster",
            "  dry_run=true    check it here, without GPUs",
            "  or run this command on a node that has the GPUs (check CUDA_VISIBLE_DEVICES)",
        ]
        needed = f"{processes} x {wanted.gpu or 'GPU'}"
        found = f"hardware asks for {needed} on this machine, where PyTorch sees {machine.gpus or 'no'} GPUs."
        raise UserError("\n".join([f"{found} Ways forward:", *ways]))
    if lack := machine.lack_of_kernels(processes):
        raise UserError(lack)
    if wanted.bf16 and not machine.has_bf16(processes):
        raise UserError("hardware.bf16=true, but this GPU has no bfloat16. Use hardware=auto or hardware.bf16=false.")
