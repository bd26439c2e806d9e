"""A function for each form of call. It makes a member's tensors, calls, and returns the works."""

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

from support import tensors


def call(member, async_op):
    """The works or futures to finish, of which a blocking call leaves none."""
    started = globals()[member.case.form.split()[0]](member, async_op)
    return [work for work in (started if isinstance(started, list) else [started]) if work]


def _parts(m):
    return range(m.case.tensors)


def _join(m, blocks):
    return torch.stack(blocks) if m.case.variant == "stacked" else torch.cat(blocks)


def _own_part(m, whole):
    if m.case.variant == "stacked":
        return whole[m.rank]
    rows = len(whole) // len(m.everyone)
    return whole.narrow(0, m.rank * rows, rows)


def _each(m, function, calls, async_op, **how):
    """One call, or several under the coalescing manager."""
    if m.case.variant != "managed":
        return function(*calls[0], group=m.group, async_op=async_op, **how)
    with _coalescing_manager(m.group, async_ops=async_op) as manager:
        for operands in calls:
            function(*operands, group=m.group, **how)
    return manager.works


def all_reduce(m, async_op):
    return dist.all_reduce(m.output(m.total(), m.block(m.rank)), m.op, m.group, async_op)


def all_reduce_many(m, async_op):
    totals = [m.output(m.total(0, part), m.block(m.rank, 0, part)) for part in _parts(m)]
    if m.case.variant == "managed":
        return _each(m, dist.all_reduce, [[total] for total in totals], async_op, op=m.op)
    return dist.all_reduce_coalesced(totals, m.op, m.group, async_op)


def sparse(m, async_op):
    dense = [m.block(sender).relu() for sender in m.everyone]
    mine, want = dense[m.rank].to_sparse(), tensors.reduced(dense, "SUM")

    def check():
        assert torch.equal(mine.to_dense(), want), "the sparse sum differs from the dense one"

    m.other_checks.append(check)
    return dist.all_reduce(mine, group=m.group, async_op=async_op)


def reduce(m, async_op):
    mine = m.block(m.rank)
    tensor = m.output(m.total(), mine) if m.is_root else m.input(mine)
    return dist.reduce(tensor, op=m.op, group=m.group, async_op=async_op, group_dst=m.case.root)


def broadcast(m, async_op):
    tensor = (m.input if m.is_root else m.output)(m.block(m.case.root))
    return dist.broadcast(tensor, group=m.group, async_op=async_op, group_src=m.case.root)


def _gathered_list(m, part=0):
    """The outputs, and the input."""
    blocks = [m.block(sender, 0, part) for sender in m.everyone]
    outputs = [
        m.output(block, block if m.in_place and sender == m.rank else None)
        for sender, block in enumerate(blocks)
    ]
    return outputs, outputs[m.rank] if m.in_place else m.input(blocks[m.rank])


def _gathered_flat(m, part=0):
    blocks = [m.block(sender, 0, part) for sender in m.everyone]
    if not m.in_place:
        return m.output(_join(m, blocks)), m.input(blocks[m.rank])
    output = m.output(_join(m, blocks), _join(m, [blocks[m.rank]] * len(blocks)))
    return output, _own_part(m, output)


def all_gather(m, async_op):
    return dist.all_gather(*_gathered_list(m), m.group, async_op)


def all_gather_flat(m, async_op):
    calls = [_gathered_flat(m, part) for part in _parts(m)]
    return _each(m, tensors.all_gather_flat, calls, async_op)


def all_gather_many(m, async_op):
    outputs, inputs = zip(*(_gathered_list(m, part) for part in _parts(m)), strict=True)
    by_sender = [[*row] for row in zip(*outputs, strict=True)]
    return dist.all_gather_coalesced(by_sender, [*inputs], m.group, async_op)


def gather(m, async_op):
    outputs, mine = _gathered_list(m) if m.is_root else (None, m.input(m.block(m.rank)))
    return dist.gather(mine, outputs, group=m.group, async_op=async_op, group_dst=m.case.root)


def gather_flat(m, async_op):
    output, mine = _gathered_flat(m) if m.is_root else (None, m.input(m.block(m.rank)))
    root = m.case.group.members[m.case.root]
    return dist.gather_single(mine, output, root, group=m.group, async_op=async_op)


def _scattered_list(m, result):
    """The output, and the inputs."""
    blocks = [m.block(m.rank, receiver) for receiver in m.everyone]
    output = m.output(result, blocks[m.rank] if m.in_place else None)
    return output, [
        output if m.in_place and receiver == m.rank else m.input(block)
        for receiver, block in enumerate(blocks)
    ]


def _scattered_flat(m, part):
    blocks = [m.block(m.rank, receiver, part) for receiver in m.everyone]
    total = m.total(m.rank, part)
    if not m.in_place:
        return m.output(total), m.input(_join(m, blocks))
    after = [total if receiver == m.rank else block for receiver, block in enumerate(blocks)]
    whole = m.output(_join(m, after), _join(m, blocks))
    return _own_part(m, whole), whole


def reduce_scatter(m, async_op):
    return dist.reduce_scatter(*_scattered_list(m, m.total(m.rank)), m.op, m.group, async_op)


def reduce_scatter_flat(m, async_op):
    calls = [_scattered_flat(m, part) for part in _parts(m)]
    return _each(m, tensors.reduce_scatter_flat, calls, async_op, op=m.op)


def scatter(m, async_op):
    result = m.block(m.case.root, m.rank)
    output, inputs = _scattered_list(m, result) if m.is_root else (m.output(result), None)
    return dist.scatter(output, inputs, group=m.group, async_op=async_op, group_src=m.case.root)


def all_to_all(m, async_op):
    own, inputs = _scattered_list(m, m.block(m.rank, m.rank))
    outputs = [own if r == m.rank else m.output(m.block(r, m.rank)) for r in m.everyone]
    return dist.all_to_all(outputs, inputs, m.group, async_op)


def all_to_all_flat(m, async_op):
    received = [m.block(sender, m.rank) for sender in m.everyone]
    sent = [m.block(m.rank, receiver) for receiver in m.everyone]
    uneven = m.case.variant == "uneven"
    splits = [[*map(len, blocks)] if uneven else None for blocks in (received, sent)]
    output, mine = m.output(torch.cat(received)), m.input(torch.cat(sent))
    return dist.all_to_all_single(output, mine, *splits, m.group, async_op)


def barrier(m, async_op):
    index = m.board.issued(dist.get_rank())

    def check():
        late = [rank for rank in m.case.callers if m.board.issued(rank) < index]
        assert not late, f"the barrier ended before ranks {late} came to it"

    if not m.case.fault:
        m.other_checks.append(check)
    if m.case.variant == "monitored":
        return m.group.monitored_barrier()
    return dist.barrier(m.group, async_op)


def send(m, async_op):
    case, how = m.case, {"group": m.group, "tag": m.case.tag}
    values = m.block(case.root, case.other)
    if m.is_root:
        return (dist.isend if async_op else dist.send)(m.input(values), group_dst=case.other, **how)
    source = None if case.variant == "any_source" else case.root
    if async_op:
        return dist.irecv(m.output(values), group_src=source, **how)
    sender = dist.recv(m.output(values), group_src=source, **how)
    assert sender == case.callers[0], f"recv named rank {sender} as the sender"
    return None


def batch(m, async_op):
    """Between about two pairs in three, a rank and itself among them."""

    def talks(sender, receiver):
        return (m.case.seed + sender + 2 * receiver) % 3 or receiver == (sender + 1) % size

    def posted(function, tensor, peer):
        return dist.P2POp(function, tensor, m.case.group.members[peer], m.group, m.case.tag)

    size, me = len(m.everyone), m.rank
    posts = [posted(dist.isend, m.input(m.block(me, r)), r) for r in m.everyone if talks(me, r)]
    posts += [posted(dist.irecv, m.output(m.block(r, me)), r) for r in m.everyone if talks(r, me)]
    works = dist.batch_isend_irecv(posts[:: 1 if (m.case.seed + me) % 2 else -1])
    if async_op:
        return works
    for work in works:
        work.wait()
    return None
