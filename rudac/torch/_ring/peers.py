"""A process group seen as a ring: what each rank tells the others, and the transfers to its neighbour."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from rudac import DeviceError
from rudac.torch._arguments import require

#: Our messages' tags start here, clear of those that the caller is likely to use.
_TAGS = 0x72756400
_NEVER_SENT = _TAGS - 1
#: Each tensor of a transfer has a tag of its own.
_TAGS_PER_CHANNEL = 16

#: It waits for a transfer to end, and returns the tensors that came.
Arrival = Callable[[], dict[str, Tensor]]


class Ring:
    """`device` is where the tensors are. `timeout` bounds each wait, and None leaves that to the group."""

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device, timeout: timedelta | None) -> None:
        require(dist.is_available() and dist.is_initialized(), "call torch.distributed.init_process_group first")
        self._group = dist.group.WORLD if group is None else group
        self.rank = dist.get_rank(self._group)
        self.size = dist.get_world_size(self._group)
        require(self.rank >= 0, "this process is not in 'group'")
        self._members = dist.get_process_group_ranks(self._group)
        self._device = device
        self._timeout = timeout
        # Gloo sends only what is in the host's memory.
        self._wire = torch.device("cpu") if dist.get_backend(self._group) == "gloo" else device

    def _neighbour(self, step: int) -> int:
        return self._members[(self.rank + step) % self.size]

    def _wait(self, work: "dist.Work") -> None:
        if self._timeout is None:
            work.wait()
        else:
            work.wait(self._timeout)

    def abandon(self) -> None:
        """Make the ranks that wait for this one fail now. Gloo closes every connection when a wait times out."""
        if self._wire.type == "cpu":
            for step in range(1, self.size):
                with suppress(RuntimeError):
                    work = dist.irecv(torch.empty(1, device="cpu"), self._neighbour(step), self._group, _NEVER_SENT)
                    work.wait(timedelta(milliseconds=1))

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        """Turn a failure of torch's into a `DeviceError`, and pass it on to the other ranks."""
        try:
            yield
        except RuntimeError as error:
            self.abandon()
            raise DeviceError(
                f"rank {self.rank} lost the ring, as another rank has died, failed or timed out: {error}",
                "the process group cannot be used again",
            ) from error

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """The numbers that each rank gave, in the order of the ranks."""
        own = torch.tensor(numbers, dtype=torch.int64, device=self._wire)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        with self._communicating():
            self._wait(dist.all_gather(rows, own, self._group, async_op=True))
        return torch.stack(rows).tolist()

    def shift(self, tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]], channel: int) -> Arrival:
        """Start to send tensors to the next rank, and to receive ones of these shapes from the rank before.

        Transfers that overlap each need a channel of their own.
        """
        if self.size == 1:
            return lambda: tensors
        sent = {name: x.to(self._wire).contiguous() for name, x in tensors.items()}
        received = {name: x.new_empty(shapes[name]) for name, x in sent.items()}
        transfers = []
        for action, step, message in (dist.irecv, -1, received), (dist.isend, 1, sent):
            for tag, x in enumerate(message.values(), start=_TAGS + _TAGS_PER_CHANNEL * channel):
                if x.numel():
                    transfers.append(dist.P2POp(action, x, self._neighbour(step), self._group, tag))
        with self._communicating():
            works = dist.batch_isend_irecv(transfers) if transfers else []

        def finish() -> dict[str, Tensor]:
            with self._communicating():
                for work in works:
                    self._wait(work)
            # Until here, this kept the tensors that were on their way alive.
            transfers.clear()
            return {name: x.to(self._device) for name, x in received.items()}

        return finish
