"""What connects a run's trainers with its `hardware.samplers`: JSON between any two, and tensors from rank 0.

Its groups stand alone. torch's default group has only the trainers, which is all that the libraries see.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from exp.config.schema import HardwareConfig
from exp.errors import LinkError, first_line

ORDERS = 0  # the channel on which rank 0 tells the samplers what to do


class Link:
    """Every rank makes one, together. Threads may use it at once, each on a channel of its own."""

    def __init__(
        self, store: dist.Store, hardware: HardwareConfig, rank: int, device: torch.device, timeout: timedelta
    ) -> None:
        self.rank, self.device = rank, device
        self.trainers, self.samplers = range(hardware.world_size), range(hardware.world_size, hardware.devices)
        self._ordering = threading.Lock()
        store.set_timeout(timeout)
        self._messages: Any = dist.ProcessGroupGloo(dist.PrefixStore("all", store), rank, hardware.devices, timeout)
        if rank in (members := [0, *self.samplers]):
            backend = getattr(dist, "ProcessGroupNCCL" if device.type == "cuda" else "ProcessGroupGloo")
            self._tensors = backend(dist.PrefixStore("weights", store), members.index(rank), len(members), timeout)

    def send(self, rank: int, channel: int, message: Any) -> None:
        """Waits until that rank asks for it. A dataclass goes as its fields."""
        data = torch.frombuffer(bytearray(json.dumps(message, default=_plain), "ascii"), dtype=torch.uint8)
        with self._reaching(rank):
            for part in (torch.tensor([len(data)]), data):
                self._messages.send([part], rank, channel).wait()

    def receive(self, rank: int, channel: int) -> Any:
        with self._reaching(rank):
            self._messages.recv([length := torch.zeros(1, dtype=torch.int64)], rank, channel).wait()
            self._messages.recv([data := torch.empty(int(length), dtype=torch.uint8)], rank, channel).wait()
        return json.loads(data.numpy().tobytes())

    def order(self, message: Any) -> None:
        """All samplers get rank 0's orders in the same sequence, whichever threads give them. Others' don't count."""
        with self._ordering:
            for sampler in self.samplers if self.rank == 0 else ():
                self.send(sampler, ORDERS, message)

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0 to every sampler. The tensor is on `device`."""
        with self._reaching(None if self.rank == 0 else 0):
            self._tensors.broadcast([tensor], dist.BroadcastOptions()).wait()

    @contextmanager
    def _reaching(self, rank: int | None) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            role = "sampler" if rank in self.samplers else "trainer"
            who = "A sampler" if rank is None else f"The {role} on rank {rank}"
            raise LinkError(f"{who} has ended, or can't be reached ({first_line(error)})") from None


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, frozenset) else vars(value)
