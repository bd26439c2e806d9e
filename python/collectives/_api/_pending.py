"""What the package's collectives return with async_op=True."""

from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import Work


class Pending:
    """A collective that has started. Until wait() returns, its input must not be written."""

    def __init__(self, result: Tensor, work: Work | None) -> None:
        """There is no work if the call has been made already, as in compiled code."""
        self._result, self._work = result, work

    def wait(self, timeout: timedelta | None = None) -> Tensor:
        """The result. On NCCL this orders the current stream, and does not block."""
        if self._work is not None:
            self._work.wait(timedelta(0) if timeout is None else timeout)
        return self._result

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def get_future(self) -> torch.futures.Future[Tensor]:
        """A future of the result."""
        result = self._result
        if self._work is None:
            done: torch.futures.Future[Tensor] = torch.futures.Future(
                devices=None if result.is_cpu else [result.device]
            )
            done.set_result(result)
            return done

        def result_unless_failed(ended: torch.futures.Future[list[Tensor]]) -> Tensor:
            ended.value()
            return result

        return self._work.get_future().then(result_unless_failed)
