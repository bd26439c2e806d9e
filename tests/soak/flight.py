"""An operation from its call to its check."""

import contextlib
import time

import torch
import torch.distributed as dist

from soak import forms

ENDINGS = ["wait", "callback", "poll"]
TIMEOUT_S = 60


class Flight:
    def __init__(self, member, ending):
        """`ending` is one of ENDINGS, or None for a blocking call."""
        self._member, self._ending = member, ending
        self._works, self._raised = [], False
        with self._noting_the_fault(dist.DistBackendError):
            self._works = forms.call(member, async_op=ending is not None)
        if ending == "callback" and self._works:
            futures = [work if _is_future(work) else work.get_future() for work in self._works]
            whole = futures[0] if len(futures) == 1 else torch.futures.collect_all(futures)
            self._checked = whole.then(lambda _: member.check())

    def finish(self):
        if self._ending == "callback" and self._works:
            self._await(self._checked.wait)
        elif self._ending == "poll":
            self._poll()
            self._await(self._member.check)
        else:
            self._await(lambda: None)
        self._member.check()
        case = self._member.case
        excused = case.kind == "send" and self._member.is_root  # It may have completed already.
        assert self._raised or excused or not case.fault, "the fault raised no error"

    def _await(self, early_check):
        """`early_check` looks at the tensors before any wait() could have completed them."""
        try:
            early_check()
        finally:  # The operation's own error says more than the wrong bytes that it leaves.
            for work in self._works:
                with self._noting_the_fault(
                    RuntimeError if _is_future(work) else dist.DistBackendError
                ):
                    work.wait()

    def _poll(self):
        deadline = time.monotonic() + TIMEOUT_S
        for work in self._works:
            while not (work.done() if _is_future(work) else work.is_completed()):
                assert time.monotonic() < deadline, f"not completed after {TIMEOUT_S} s of polling"
                time.sleep(1e-4)

    @contextlib.contextmanager
    def _noting_the_fault(self, kind):
        try:
            yield
        except kind as error:
            if not self._member.case.fault or "densecoll: " not in str(error):
                raise
            self._raised = True


def _is_future(work):
    """torch's `*_coalesced` functions return one in place of a work."""
    return isinstance(work, torch._C.Future)
