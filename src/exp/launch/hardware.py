"""Match the configured hardware with what this machine has."""

import os
from dataclasses import dataclass

from exp.config.schema import HardwareConfig
from exp.errors import UserError


@dataclass(frozen=True)
class Machine:
    gpus: int
    bf16: bool
    started_as: tuple[int, int] | None = None  # (nodes, processes on each), when the user's torchrun started us


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def this_machine() -> Machine:
    import torch

    gpus = torch.cuda.device_count()
    bf16 = gpus > 0 and torch.cuda.get_device_capability(0)[0] >= 8
    if not under_torchrun():
        return Machine(gpus, bf16)
    world = int(os.environ["WORLD_SIZE"])
    local = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    return Machine(gpus, bf16, (world // local, local))


def declared_machine(hardware: HardwareConfig) -> Machine:
    """The machine that `hardware` describes, for a run that will not start here."""
    if hardware.device == "auto":
        return this_machine()
    if hardware.device == "cuda" and (hardware.processes is None or hardware.bf16 is None):
        raise UserError("The GPUs can't be looked at from here. Set hardware.processes and hardware.bf16.")
    processes = hardware.processes or 1
    return Machine(processes * (hardware.device == "cuda"), bool(hardware.bf16), (hardware.nodes, processes))


def resolve_hardware(wanted: HardwareConfig, machine: Machine) -> HardwareConfig:
    """`wanted` with nothing left on auto."""
    device = wanted.device if wanted.device != "auto" else "cuda" if machine.gpus else "cpu"
    nodes, processes = machine.started_as or (
        wanted.nodes,
        wanted.processes or (device == "cuda" and machine.gpus) or 1,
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
    bf16 = device == "cuda" and (machine.bf16 if wanted.bf16 is None else wanted.bf16)
    return wanted.model_copy(update={"device": device, "nodes": nodes, "processes": processes, "bf16": bf16})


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
    if wanted.bf16 and not machine.bf16:
        raise UserError("hardware.bf16=true, but this GPU has no bfloat16. Use hardware=auto or hardware.bf16=false.")
