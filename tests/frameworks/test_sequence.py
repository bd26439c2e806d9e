"""Models of transformers on a sharded sequence, beside the stock model in one process."""

import copy
import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import collectives
from support import launch, models
from support.llama import VOCABULARY

IMPORTS = (*launch.SLOW_IMPORTS, "transformers.models.llama.modeling_llama")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "head_dim": 8}


def tiny(kind, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {**SIZES, "num_key_value_heads": 2, "num_hidden_layers": 2, "initializer_range": 0.2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{**sizes, **tokens, **changes})
    return AutoModelForCausalLM.from_config(config).train()


def batches(seed=0):
    tokens = torch.randint(VOCABULARY, (2, 14), generator=torch.Generator().manual_seed(seed))
    mask = torch.tensor([[0] * 6 + [1] * 8, [1] * 4 + [0] * 10])
    positions = torch.tensor([[*range(5), *range(8), 0], [*range(3), *range(11)]])
    plain = {"input_ids": tokens, "labels": tokens}
    return [
        plain,
        {**plain, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)},
        {**plain, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)},
        {**plain, "position_ids": positions, "num_items_in_batch": 50},
        {"input_ids": tokens[:, :2], "labels": tokens[:, :2]},  # A rank has no position.
    ]


def compare(ours, alone, mesh, batch, others=()):
    """`others` are the batches of the other replicas."""
    got, want = ours(**batch), alone(**batch, use_cache=False)
    losses = [want.loss, *(alone(**other, use_cache=False).loss for other in others)]
    torch.autograd.backward([got.loss, sum(losses) / len(losses)])
    torch.testing.assert_close(got.loss, want.loss)
    logits = collectives.all_gather(got.logits.detach(), 1, group=mesh.get_group())
    torch.testing.assert_close(logits[:, : want.logits.size(1)], want.logits, atol=1e-4, rtol=0)
    gradients = [
        {name: models.whole(x.grad) for name, x in model.named_parameters()}
        for model in (ours, alone)
    ]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    ours.zero_grad()
    alone.zero_grad()


def with_fsdp(model, layers, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (*layers, model):
        fully_shard(module, mesh=mesh)


def trains():
    mesh = init_device_mesh("cpu", (3,))
    for strategy in ("ring", "ulysses", "gather"):
        ours, alone = tiny("llama"), tiny("llama")
        collectives.dtensor.shard_sequence(ours, mesh, strategy=strategy)
        with_fsdp(ours, ours.model.layers, mesh)
        for batch in batches():
            compare(ours, alone, mesh, batch)

    # Learned positions; a window that is wide enough; FSDP2 first; and recomputed layers.
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    for alone in (tiny("gpt2", **dropouts), tiny("mistral", sliding_window=14)):
        ours = copy.deepcopy(alone)
        with_fsdp(ours, [], mesh)
        collectives.dtensor.shard_sequence(ours, mesh)
        ours.gradient_checkpointing_enable()
        for batch in batches()[1:3]:
            compare(ours, alone, mesh, batch)


def trains_beside_replicas():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "context"))
    ours, alone, replica = tiny("llama"), tiny("llama"), grid.get_local_rank("data")
    collectives.dtensor.shard_sequence(ours, grid["context"])
    with_fsdp(ours, ours.model.layers, init_device_mesh("cpu", (4,)))
    compare(ours, alone, grid["context"], batches(replica)[2], [batches(1 - replica)[2]])


def refuses():
    mesh, tokens = init_device_mesh("cpu", (2,)), batches()[0]["input_ids"]

    def sharded(model, mesh=mesh):
        collectives.dtensor.shard_sequence(model, mesh)
        return model

    llama = sharded(tiny("llama"))
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for action, message in [
        (lambda: sharded(torch.nn.Linear(2, 2)), "not a model of transformers"),
        (lambda: sharded(llama), "sharded already"),
        (lambda: sharded(tiny("llama").model), "not a causal language model"),
        (lambda: sharded(tiny("llama"), init_device_mesh("cpu", (1, 2))), "has 2 dimensions"),
        (lambda: sharded(tiny("llama", rope_parameters=dynamic)), "rotary embedding"),
        (lambda: sharded(tiny("lfm2", layer_types=["conv", "full_attention"])), "mixes positions"),
        (lambda: sharded(tiny("gemma2"))(tokens), "has softcap"),
        (lambda: sharded(tiny("mistral", sliding_window=13))(tokens), "window of 13, in a .* 14"),
        (lambda: sharded(tiny("llama", is_causal=False))(tokens), "mask that is not causal"),
        (lambda: llama(tokens.roll(dist.get_rank(), 1)), "must pass the same batch"),
        (lambda: llama(tokens, torch.ones(2, 1, 14, 14)), "attention_mask of its shape"),
        (lambda: llama.generate(tokens, max_new_tokens=1), "neither a cache nor"),
        (lambda: llama.model(tokens), "not a part of it"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


def on_a_rank(name):
    dist.init_process_group("densecoll")
    globals()[name]()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("program", "size"), [(trains, 3), (trains_beside_replicas, 4), (refuses, 2)]
)
def test_on_ranks(program, size):
    job = launch.job(on_a_rank, program.__name__)
    launch.Plain().run(size, *job, timeout=300, preload=IMPORTS).check()


def test_the_example_trains_smollm2_as_one_process_does(tmp_path):
    text = tmp_path / "text"
    text.write_text(
        "The ring passes keys on.\n\nEvery rank has a part of the long sequence.\n\nYes."
    )
    example = [launch.ROOT / "examples" / "packed_documents.py", "--text", text]
    example += ["--length", "25", "--steps", "2"]
    alone, sharded = (
        launch.run([*launcher, sys.executable, *example], timeout=600).check()
        for launcher in ([], launch.installed()["mpich"].command(2))
    )
    want, got = (
        [float(loss) for loss in re.findall(r"^step \d: loss (\S+) on 5 documents", output, re.M)]
        for output in (alone, sharded)
    )
    assert len(want) == 2 and want[1] < 0.9 * want[0], alone
    assert got == pytest.approx(want, rel=1e-4), sharded
