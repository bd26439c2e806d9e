"""Eight ranks on stated hosts: every algorithm on many topologies, and the model of their costs."""

import itertools
import math
import os
import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import collectives
import test_any_layout
import test_conversions
import test_pairwise
from collectives import Options
from collectives.bench.model import COLLECTIVES, cost_on_host
from collectives.cli import main
from support import log, tensors
from support.launch import ROOT, Plain
from support.pool import Pool, group_with
from support.tensors import CHANNELS_LAST, CONTIGUOUS, NARROWED
from test_any_layout import Case, Rank

pytestmark = pytest.mark.xdist_group("eight")

SIZE = 8
# A letter for each rank's host.
TOPOLOGIES = ["aaaabbbb", "abcdabcd", "abbcbcab", "abcdefgh", "abcdeeba", "baaaaaaa"]
FORMS = [form for form in test_any_layout.FORMS if "stacked" not in form]


@pytest.fixture(scope="module")
def eight():
    with Pool(Plain(), SIZE) as pool:
        yield pool


def ranks_of(hosts):
    return tuple(
        tuple(rank for rank, host in enumerate(hosts) if host == name)
        for name in dict.fromkeys(hosts)
    )


def route_on(rank, size, hosts):
    info = collectives.info(group_with(hosts=hosts))
    return info.cpu.transport, info.hosts


@pytest.mark.parametrize("hosts", TOPOLOGIES)
def test_group_learns_its_topology(eight, hosts):
    transport = "gloo" if len(set(hosts)) == SIZE else "shm+gloo"
    assert eight.run(route_on, hosts) == [(transport, ranks_of(hosts))] * SIZE


def subgroups(rank, size, hosts):
    found = []
    for members in [0, 4], [1, 2, 3], [0, 1, 2, 5, 6]:
        group = dist.new_group(members, pg_options=Options(host_id=hosts[rank]))
        if rank in members:
            tensor = tensors.ramp(rank, 100_000)
            dist.all_reduce(tensor, group=group)
            assert torch.equal(tensor, tensors.ramp_sum(members, 100_000))
            found.append((collectives.info(group).cpu.transport, collectives.info(group).hosts))
            dist.destroy_process_group(group)
    return found


def reduces_in_a_pair(rank, size):
    group = dist.new_group([0, 1], pg_options=Options(host_id=str(rank), log="debug"))
    if rank > 1:
        return
    for dtype, layout in itertools.product([torch.float32, torch.bfloat16], [CONTIGUOUS, NARROWED]):
        for rows, algorithm in (150, "one-shot"), (900, "two-shot"):
            scene, shape = tensors.Scene(dtype), (2, 3, rows, 101)
            parts = [tensors.operands(shape, dtype, peer) for peer in (0, 1)]
            tensor = scene.output(tensors.reduced(parts, "SUM"), layout, before=parts[rank])
            with log.captured() as said:
                dist.all_reduce(tensor, group=group)
                assert f"gloo, {algorithm}," in said.lines()[-1]
            scene.check()
    dist.destroy_process_group(group)


def test_two_hosts_of_one_rank_reduce_a_medium_tensor_in_one_step(eight):
    eight.run(reduces_in_a_pair)


def test_subgroup_has_a_topology_of_its_own(eight):
    spread = ("shm+gloo", ((0,), (1, 3), (2, 4)))
    assert eight.run(subgroups, "abcdabcd")[:2] == [
        [("shm", ((0, 1),)), spread],
        [("gloo", ((0,), (1,), (2,))), spread],
    ]


def forced(rank, size):
    info = collectives.info(group_with(hosts="aaaabbbb", cpu="gloo"))
    with pytest.raises(dist.DistBackendError, match="shm cannot work: the ranks are on 2 hosts"):
        group_with(hosts="aaaabbbb", cpu="shm")
    return info.cpu.transport, len(info.hosts), info.bytes_between_hosts


def test_a_named_transport_is_used_alone(eight):
    assert eight.run(forced) == [("gloo", 2, None)] * SIZE


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=25)
@given(data=st.data(), hosts=st.sampled_from(TOPOLOGIES))
def test_random_case(eight, form, data, hosts):
    case = data.draw(test_any_layout.cases(form, SIZE))
    assume(not (case.dtype.is_complex and case.op == "PRODUCT"))  # Eight factors are not exact.
    eight.run(test_any_layout.run_case, replace(case, hosts=hosts, agree="auto"))


@pytest.mark.parametrize("form", ["all_to_all", "all_to_all_single", "gather", "scatter"])
@settings(max_examples=12)
@given(data=st.data(), hosts=st.sampled_from(TOPOLOGIES))
def test_random_pairwise_case(eight, form, data, hosts):
    case = data.draw(test_pairwise.cases(form, SIZE))
    eight.run(test_pairwise.run_case, replace(case, hosts=hosts, agree="auto"))


@pytest.mark.parametrize("form", test_conversions.FORMS)
@settings(max_examples=20)
@given(data=st.data(), hosts=st.sampled_from([*TOPOLOGIES, "aaaaaaaa"]))
def test_random_conversion(eight, form, data, hosts):
    case = data.draw(test_conversions.cases(form, SIZE))
    eight.run(test_conversions.run_case, replace(case, hosts=hosts))


def link_bytes_of_reduce_scatters(rank, size, hosts):
    """For float32, and for bfloat16 with a float32 result."""
    group, x, sent = group_with(hosts=hosts), tensors.ramp(rank, size << 17), []
    for each in x, x.bfloat16():
        before = collectives.info(group).bytes_between_hosts
        result = collectives.reduce_scatter(each, group=group, dtype=torch.float32)
        assert torch.equal(result, tensors.ramp_sum(range(size), len(x)).chunk(size)[rank])
        sent.append(collectives.info(group).bytes_between_hosts - before)
    return sent


def test_a_widening_reduce_scatter_takes_the_form_with_fewer_bytes_on_each_link(eight):
    sent = torch.tensor(eight.run(link_bytes_of_reduce_scatters, "baaaaaaa"), dtype=torch.float)
    assert sent[0, 1] / sent[0, 0] == pytest.approx(0.5, abs=0.001)  # One rank sends its halves.
    assert sent[1:, 1].sum() == sent[1:, 0].sum()  # Seven send one partial sum.


def windowed_conversions(rank, size):
    """With this workspace, the flat algorithms' chunks would be too short."""
    for case in test_conversions.image_cases(size, hosts="a" * size):
        if case.form != "all_gather" and case.layouts[0] != case.layouts[1]:
            test_conversions.run_case(
                rank, size, replace(case, shape=(1, 7, 70, 90), workspace="1M")
            )


def test_conversions_in_windows(eight):
    options = Options(workspace="1M")
    cost = cost_on_host("reduce_scatter", torch.bfloat16, 44100, [range(SIZE)], 0, options=options)
    assert cost.algorithm == "windowed"
    eight.run(windowed_conversions)


def algorithm_of(case):
    collective = re.sub("_(uneven|flat)", "", case.form)
    count = max(torch.Size(shape).numel() for shape in case.shapes)
    hosts, options = ranks_of(case.hosts), Options(workspace=case.workspace, reduce=case.reduce)
    return cost_on_host(collective, case.dtype, count, hosts, 0, options=options).algorithm


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("hosts", "workspace", "rows", "algorithm"),
    [
        ("aaaabbbb", "1M", 131, "two-level pairwise"),
        ("abbcbcab", "256K", 131, "two-level pairwise"),
        ("abcdeeba", "16M", 131, "two-level pairwise"),
        ("abcdabcd", "256K", 47, "two-level Bruck"),
        ("abcdeeba", "256K", 37, "two-level Bruck"),
    ],
)
def test_several_rails_and_rounds(eight, form, hosts, workspace, rows, algorithm):
    layouts = [CHANNELS_LAST, CONTIGUOUS, NARROWED, CONTIGUOUS] * 2
    ranks = tuple(Rank(each, each, in_place=r % 3 == 1) for r, each in enumerate(layouts))
    for dtype, op in (torch.float32, "AVG"), (torch.bfloat16, "PREMUL_SUM"):
        columns = (72 if "gather" in form or "scatter" in form else 583) // dtype.itemsize
        shapes = tuple((2 - r % 3 * ("uneven" in form), 3, rows, columns) for r in range(SIZE))
        case = Case(form, dtype, shapes, ranks, op, root=5, workspace=workspace, hosts=hosts)
        assert algorithm_of(case) == algorithm
        eight.run(test_any_layout.run_case, case)


@pytest.mark.parametrize("form", [form for form in FORMS if "reduce" in form])
def test_windows_on_one_host_keep_rank_order(eight, form):
    """At this workspace eight ranks have as little shared memory each as 64 have by default."""
    ranks = tuple(Rank(CHANNELS_LAST, NARROWED, in_place=r == 2) for r in range(SIZE))
    shapes = tuple((2 - r % 3 * ("uneven" in form), 3, 131, 101) for r in range(SIZE))
    for dtype in torch.float32, torch.bfloat16, torch.float8_e4m3fn:
        case = Case(form, dtype, shapes, ranks, "AVG", root=3, workspace="2M", hosts="a" * SIZE)
        assert algorithm_of(case) == "windowed"
        eight.run(test_any_layout.run_case, case)


@pytest.mark.parametrize("form", [form for form in FORMS if "reduce" in form])
@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        (torch.float32, "PREMUL_SUM"),
        (torch.float16, "AVG"),
        (torch.bfloat16, "PRODUCT"),
        (torch.float8_e5m2, "AVG"),
        (torch.int64, "SUM"),
    ],
    ids=str,
)
def test_windows_between_hosts_keep_rank_order(eight, form, dtype, op):
    """At this workspace eight ranks have chunks as short as 130 have by default."""
    layouts = [CHANNELS_LAST, CONTIGUOUS, NARROWED, CONTIGUOUS] * 2
    ranks = tuple(Rank(each, each, in_place=r % 3 == 1) for r, each in enumerate(layouts))
    columns = (88 if "scatter" in form else 704) // dtype.itemsize
    shapes = tuple((2 - r % 3 * ("uneven" in form), 3, 131, columns) for r in range(SIZE))
    case = Case(form, dtype, shapes, ranks, op, 5, "900K", "exact", hosts="abbcbcab")
    assert algorithm_of(case) == "in rank order"
    eight.run(test_any_layout.run_case, case)


@pytest.mark.parametrize("hosts", ["aaaaaaaa", "aaaaaaab", "abcdabcd"])
@pytest.mark.parametrize("form", ["all_to_all", "gather", "scatter"])
def test_pairwise_calls_in_windows(eight, form, hosts):
    rows = tuple(tuple((s + 2 * r) % 3 for r in range(SIZE)) for s in range(SIZE))
    layouts = ((CHANNELS_LAST, NARROWED), (CONTIGUOUS, CONTIGUOUS)) * 4
    case = test_pairwise.Case(form, torch.float32, rows, (3, 53, 61), layouts, root=2)
    eight.run(test_pairwise.run_case, replace(case, workspace="1500K", hosts=hosts))


def counted(rank, size, hosts, reduce, calls):
    """The messages and bytes that this rank sends to other hosts in each call."""
    group, found = group_with(hosts=hosts, reduce=reduce), []
    for collective, dtype, count in calls:
        block, blocks = tensors.noise((count,), dtype, rank), torch.ones(size, count, dtype=dtype)
        blocks[0] = block
        arguments = {
            "all_gather": (tensors.all_gather_flat, blocks.flatten(), block),
            "reduce_scatter": (tensors.reduce_scatter_flat, block, blocks.flatten()),
            "all_reduce": (dist.all_reduce, block),
            "broadcast": (dist.broadcast, block, 3),
            "reduce": (dist.reduce, block, 3),
            "all_to_all": (dist.all_to_all_single, torch.empty_like(blocks), blocks),
        }[collective]
        before = collectives.info(group)
        arguments[0](*arguments[1:], group=group)
        after = collectives.info(group)
        found.append(
            (
                after.messages_between_hosts - before.messages_between_hosts,
                after.bytes_between_hosts - before.bytes_between_hosts,
            )
        )
    return found


@pytest.mark.parametrize(
    ("hosts", "reduce"), [*((hosts, "auto") for hosts in TOPOLOGIES), ("abbcbcab", "exact")]
)
def test_model_gives_what_real_ranks_send(eight, hosts, reduce):
    calls = [
        (collective, dtype, count)
        for collective in COLLECTIVES
        for dtype in (torch.float32, torch.bfloat16)
        for count in (12, 901, 9001, 200_003)
    ]
    real, layout, seen = eight.run(counted, hosts, reduce, calls), ranks_of(hosts), set()
    for index, call in enumerate(calls):
        for host, ranks in enumerate(layout):
            cost = cost_on_host(*call, layout, host, root=3, options=Options(reduce=reduce))
            sent = tuple(map(sum, zip(*(real[rank][index] for rank in ranks), strict=True)))
            assert sent == (
                cost.agreement.messages + cost.between_hosts.messages,
                cost.agreement.bytes + cost.between_hosts.bytes,
            ), (call, host, cost)
            seen.add(cost.algorithm)
    assert {"inline", "two-level pairwise", "pairwise"} <= seen


def cost(collective, dtype, hosts, ranks, size=64 << 20):
    """On the root's host, for a tensor of `size` bytes on the larger side."""
    blocks = 1 if collective in ("all_reduce", "broadcast", "reduce") else hosts * ranks
    layout = [range(host * ranks, (host + 1) * ranks) for host in range(hosts)]
    return cost_on_host(collective, dtype, size // dtype.itemsize // blocks, layout, 0)


@pytest.mark.parametrize(("hosts", "each"), [(2, 4), (4, 1), (4, 2), (128, 8), (512, 8), (64, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_link_carries_the_least_bytes_in_long_messages(hosts, each, dtype):
    away = (64 << 20) * (hosts - 1) // hosts
    sums = away * (2 if dtype.itemsize == 2 and each > 1 else 1)
    bounds = {"all_gather": away, "reduce_scatter": sums, "all_reduce": sums + away}
    for collective, bound in bounds.items():
        sent = cost(collective, dtype, hosts, each).between_hosts
        assert sent.bytes == bound and sent.bytes / sent.messages >= 32 << 10


def test_small_tensors_take_logarithmic_steps():
    steps = {
        collective: cost(collective, torch.float32, 512, 8, 4 << 20).between_hosts.steps
        for collective in ("all_gather", "reduce_scatter", "all_reduce", "broadcast")
    }
    assert steps == {"all_gather": 9, "reduce_scatter": 9, "all_reduce": 18, "broadcast": 18}


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "reduce_scatter", "broadcast"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_up_to_64_kib_take_only_the_steps_of_the_agreement(collective, dtype):
    for hosts, each in itertools.product([2, 3, 5, 8, 13, 32, 100], [1, 8]):
        found = cost(collective, dtype, hosts, each, 64 << 10)
        assert (found.algorithm, found.agreement.steps) == ("inline", math.ceil(math.log2(hosts)))


@pytest.mark.parametrize("collective", ["all_reduce", "reduce_scatter", "reduce"])
@pytest.mark.parametrize(("hosts", "each"), [(128, 8), (1024, 1)])
def test_sums_in_rank_order_keep_their_messages_long(collective, hosts, each):
    layout = [range(host * each, (host + 1) * each) for host in range(hosts)]
    size = (128 << 20) // (1024 if collective == "reduce_scatter" else 1)
    for dtype, reduce in (torch.bfloat16, "exact"), (torch.float8_e4m3fn, "auto"):
        count, options = size // dtype.itemsize, Options(reduce=reduce)
        sent = cost_on_host(collective, dtype, count, layout, 1, options=options).between_hosts
        assert sent.bytes / sent.messages >= 64 << 10


def test_small_blocks_of_all_to_all_travel_in_one_message_for_each_host():
    assert cost("all_to_all", torch.float32, 16, 8, 128 << 10).between_hosts.messages == 15


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("size", [16, 64])
def test_chunks_in_shared_memory_stay_long(collective, size):
    sent = cost(collective, torch.float32, 1, size).within_host
    assert sent.bytes / sent.messages >= 16 << 10


def test_design_page_has_the_models_figures(capsys, monkeypatch):
    for name in [name for name in os.environ if name.startswith("DENSECOLL_")]:
        monkeypatch.delenv(name)
    page = (ROOT / "docs" / "design.md").read_text()
    tables = re.findall(r"`densecoll (model [^`]*)`[^|]*\n\n((?:\|.*\n)+)", page)
    assert len(tables) >= 2
    for command, table in tables:
        assert main(command.split()) == 0
        assert capsys.readouterr().out == table


@pytest.mark.parametrize(
    ("words", "cause"),
    [("--hosts 1024 -N 8", "at most 4096"), ("--hosts 0", "at least 1"), ("sum", "is not one of")],
)
def test_model_refuses_bad_arguments(capsys, words, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["model", *words.split()])
    assert cause in capsys.readouterr().err
