"""What making a group costs the store. The ranks are threads."""

import collections
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from collectives._bootstrap._members import Members


class CountingStore:
    """Notes each operation, with its number of keys."""

    def __init__(self):
        self._store, self.keys = dist.HashStore(), collections.deque()

    def __getattr__(self, name):
        def counted(keys, *arguments):
            self.keys.append((name, len(keys) if isinstance(keys, list) else 1))
            return getattr(self._store, name)(keys, *arguments)

        return counted


def on_threads(size, body, timeout=60):
    store = CountingStore()

    def join(rank):
        return Members(store, rank, size, "test", timedelta(seconds=60))

    with ThreadPoolExecutor(size) as threads:
        everyone = list(threads.map(join, range(size)))
        store.keys.clear()
        for members in everyone:
            members.timeout = timedelta(seconds=timeout)
        return list(threads.map(body, everyone)), store.keys


@pytest.mark.parametrize("size", [4, 64])
def test_an_exchange_reads_and_writes_keys_in_proportion_to_the_ranks(size):
    results, keys = on_threads(size, lambda members: members.exchange(members.rank))
    assert results == [list(range(size))] * size
    # The last rank reads every value, and writes the summary. Waiting ranks read the roll too.
    operations = collections.Counter(each for each in keys if each[0] not in ("check", "get"))
    each_rank = dict.fromkeys([("append", 1), ("add", 1), ("multi_get", 1)], size)
    assert operations == {**each_rank, ("set", 1): size + 1, ("multi_get", size): 1}
    assert {count for name, count in keys if name == "check"} == {1}


def test_a_rank_that_has_timed_out_does_not_hold_up_another():
    def body(members):
        if members.rank == 0:
            with pytest.raises(dist.DistBackendError, match="waiting for rank 1"):
                members.exchange("early")
            given_up.set()
            return None
        assert given_up.wait(60)
        return members.exchange("late")

    given_up = threading.Event()
    assert on_threads(2, body, timeout=0.2)[0] == [None, ["early", "late"]]


def test_every_rank_names_one_that_does_not_come():
    def wait(members):
        if members.rank != 17:
            with pytest.raises(dist.DistBackendError, match=r"0.3 s waiting for rank 17\.$"):
                members.exchange(None)

    on_threads(20, wait, timeout=0.3)
