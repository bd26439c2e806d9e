"""Kernels for one tile of the scores, which also return the softmax's denominator.

Operands are (batch, heads, positions, features), and key and value may have groups of heads. A
causal tile is square, since torch's kernels disagree on where another's diagonal lies, and has no
mask. Backward is given the result and the denominator of whole rows, so the tiles' gradients add.
"""

import functools
import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from collectives.dtensor._private import attention_kernels
from collectives.dtensor._ring import empty_as

# torch's fused kernels are the operators aten::_scaled_dot_product_NAME.
CPU, FLASH = "flash_attention_for_cpu", "flash_attention"
CUDNN, EFFICIENT = "cudnn_attention", "efficient_attention"
UNFUSED = "math"


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums are kept in."""
    return torch.promote_types(dtype, torch.float32)


def with_heads(x: Tensor, heads: int) -> Tensor:
    """Repeats each head for all of its group."""
    if x.size(1) == heads:
        return x
    return x.unsqueeze(2).expand(-1, -1, heads // x.size(1), -1, -1).flatten(1, 2)


def is_learned(mask: Tensor | None, dropout: float) -> bool:
    """Whether the mask may need a gradient.

    The first pass of a reentrant checkpoint cannot tell, and must drop what the second does.
    """
    return mask is not None and mask.is_floating_point() and (mask.requires_grad or dropout > 0)


def choose(operands: list[Tensor], mask: Tensor | None, dropout: float, varying: bool) -> list[str]:
    """The kernels that torch would take for a tile with no mask, and for one with a mask.

    cuDNN compiles a graph for each new shape, so it is passed over if the shapes are `varying`.
    """
    query, key, value = (x[:, :1] for x in operands)
    refusing = [CPU, FLASH, CUDNN] if is_learned(mask, dropout) else [FLASH]
    if query.is_cpu:
        usable = {CPU: not dropout and value.size(3) == query.size(3) and cuda.flash_sdp_enabled()}
    else:
        params = cuda.SDPAParams(query, key, value, None, dropout, False, False)
        # This setting gives cuDNN's log-sum-exp another layout.
        varying = varying or os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1"
        fits = {
            CUDNN: not varying and cuda.can_use_cudnn_attention(params),
            FLASH: query.size(3) % 8 == 0 and cuda.can_use_flash_attention(params),  # torch pads.
            EFFICIENT: cuda.can_use_efficient_attention(params),
            UNFUSED: cuda.math_sdp_enabled(),
        }
        order = attention_kernels(query.device)
        usable = {name: fits.get(name, False) and dropout < 1 for name in order}
        if mask is not None and mask.dtype not in (torch.bool, query.dtype):
            refusing = [FLASH, CUDNN, EFFICIENT]
    names = [*filter(usable.get, usable), UNFUSED]
    return [names[0], next(name for name in names if name not in refusing)]


class Softmax(NamedTuple):
    """Rows of attention, which are `weighted / total`. The denominator is `exp(shift) * total`.

    A single logarithm would lose `total` beside the huge negative numbers that masks may add.
    """

    weighted: Tensor
    shift: Tensor
    total: Tensor

    @classmethod
    def of_no_keys(cls, zeros: Tensor) -> "Softmax":
        """The shift is finite, so that no difference of two is NaN."""
        total = zeros.new_zeros(*zeros.shape[:-1], 1)
        return cls(zeros, torch.full_like(total, torch.finfo(zeros.dtype).min), total)

    def add(self, tile: "Softmax") -> None:
        shift = torch.maximum(self.shift, tile.shift)
        old, new = (self.shift - shift).exp_(), (tile.shift - shift).exp_()
        self.weighted.mul_(old).addcmul_(tile.weighted, new)
        self.total.mul_(old).addcmul_(tile.total, new)
        self.shift.copy_(shift)

    def finished(self) -> list[Tensor]:
        """The rows, and their shift beside their total. A row that saw no key is 0, as in torch."""
        hidden = self.total == 0
        pair = [self.shift.masked_fill_(hidden, 0), self.total.masked_fill_(hidden, 1)]
        return [self.weighted.div_(self.total), torch.cat(pair, 3)]


@dataclass
class Unfused:
    """Builds the scores, in float32 or wider. It takes any arguments."""

    name: str
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    causal: bool
    scale: float
    dropout: float

    def forward(self) -> Softmax:
        """A row that the mask hides has `weighted` and `total` 0, and the lowest shift."""
        query, key, value = self._operands(wide(self.query.dtype))
        scores = self._scores(query, key)
        shift = scores.amax(-1, keepdim=True).clamp_min_(torch.finfo(scores.dtype).min)
        weights = scores.sub_(shift).exp_()
        total = weights.sum(-1, keepdim=True)
        if self.dropout:
            weights *= self._kept(weights)
        return Softmax(weights @ value, shift, total)

    def backward(self, rows: Softmax, gradient: Tensor, of_mask: bool) -> list[Tensor]:
        """The gradients of query, key and value, and with `of_mask` that of the scores.

        `rows.weighted` is already divided. The generator is in the state that forward found. A
        kernel that takes no groups of heads gives key and value a gradient for each head.
        """
        query, key, value = self._operands(wide(self.query.dtype))
        weights = self._scores(query, key).sub_(rows.shift).exp_().div_(rows.total)
        gradient = gradient.to(weights.dtype)
        of_scores, dropped = gradient @ value.mT, weights
        if self.dropout:
            dropped = self._kept(weights)
            of_scores *= dropped
            dropped *= weights
        of_scores.sub_((gradient * rows.weighted).sum(-1, keepdim=True)).mul_(weights)
        of_query, of_key = (of_scores @ key).mul_(self.scale), of_scores.mT @ (query * self.scale)
        return [of_query, of_key, dropped.mT @ gradient, of_scores][: 3 + of_mask]

    def _operands(self, dtype: torch.dtype) -> list[Tensor]:
        heads = self.query.size(1)
        return [with_heads(x.to(dtype), heads) for x in (self.query, self.key, self.value)]

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores, mask = query * self.scale @ key.mT, self.mask
        if self.causal:
            mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril_()
        return scores if mask is None else _masked(scores, mask)

    def _kept(self, weights: Tensor) -> Tensor:
        kept = weights.new_empty(weights.shape).bernoulli_(1 - self.dropout)
        return kept.div_(1 - self.dropout) if self.dropout < 1 else kept


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else scores.add_(mask)


@functools.cache
def _operator(name: str) -> tuple[Any, set[str]]:
    """A fused kernel, and the names of its arguments."""
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{name}").default
    return operator, {argument.name for argument in operator._schema.arguments}


class Fused(Unfused):
    """The same by one of torch's kernels, which give the denominator as its logarithm."""

    def forward(self) -> Softmax:
        weighted, logarithm, *_ = self._call()
        shift, bias = logarithm.narrow(2, 0, weighted.size(2)), self._bias
        shift = shift if self.name == CUDNN else shift.unsqueeze(3)
        if bias is None or self.mask is None:
            return Softmax(weighted, shift, shift.new_ones(()))
        most, total = bias.amax(-1, keepdim=True), torch.ones_like(shift)
        if self.mask.is_floating_point():
            # A mask such as finfo.min absorbs the scores, so that a row weighs those keys alike. It
            # also absorbs the logarithm of their number.
            is_absorbed = (shift == most) & (shift.abs() * torch.finfo(shift.dtype).eps > 32)
            total = total.where(~is_absorbed, (bias == most).sum(-1, True, dtype=shift.dtype))
        # For a hidden row the kernels' logarithm is 0, which would count as a key with that score.
        hidden = most == -math.inf
        weighted = (weighted * total).masked_fill_(hidden, 0)
        lowest = torch.finfo(shift.dtype).min
        return Softmax(weighted, shift.masked_fill(hidden, lowest), total.masked_fill_(hidden, 0))

    def backward(self, rows: Softmax, gradient: Tensor, of_mask: bool) -> list[Tensor]:
        result, logarithm = rows.weighted, (rows.shift + rows.total.log())[..., 0].contiguous()
        state = [gradient.new_empty(shape, dtype=torch.uint64) for shape in [(2,), ()]]
        # These kernels assume the layouts that their own forward gives. Some versions of torch
        # look up cuDNN's compiled graph by the strides of query, key and value alone.
        if self.name == EFFICIENT:
            result = result.transpose(1, 2).contiguous().transpose(1, 2)
            logarithm = F.pad(logarithm, (0, -result.size(2) % 32), value=math.inf)
            state = [torch.empty((), dtype=torch.int64, device="cpu")] * 2
        elif self.name == CUDNN:
            result, gradient = (empty_as(self.query, x.shape).copy_(x) for x in (result, gradient))
            logarithm, state = logarithm[..., None], [gradient.new_empty((), dtype=torch.int64)] * 2
        if self.dropout:  # The random state has the kernel's own format, so forward runs again.
            state = self._call()[slice(2, 4) if self.name == EFFICIENT else slice(6, 8)]
        saved = {"out": result, "logsumexp": logarithm, "cum_seq_q": None, "cum_seq_k": None}
        saved |= {"philox_seed": state[0], "philox_offset": state[1]}
        found = self._call(gradient, **saved, grad_input_mask=[True, True, True, of_mask])
        return list(found[: 3 + of_mask])

    def _call(self, *gradient: Tensor, **named: Any) -> Any:
        """Runs forward, or backward on a gradient. Each kernel takes some of the same names."""
        query, key, value, bias = self.query, self.key, self.value, self._bias
        if self.name == EFFICIENT:  # This kernel neither takes groups of heads nor broadcasts.
            query, key, value = self._operands(query.dtype)
            bias = None if bias is None else bias.expand(*query.shape[:-1], -1)
        named |= {"attn_mask": bias, "attn_bias": bias, "is_causal": self.causal}
        named |= {"dropout_p": self.dropout, "scale": self.scale, "compute_log_sumexp": True}
        named |= {"max_q": query.size(2), "max_k": key.size(2)}
        operator, takes = _operator(self.name + "_backward" * bool(gradient))
        return operator(*gradient, query, key, value, **{k: named[k] for k in takes & named.keys()})

    @functools.cached_property
    def _bias(self) -> Tensor | None:
        """The mask as an addend, with rows that are aligned as the GPU's kernels need them."""
        mask, keys = self.mask, self.key.size(2)
        if mask is None:
            return None
        dtype = torch.promote_types(mask.dtype, self.query.dtype)
        zeros = mask.new_zeros(*mask.shape[:-1], keys + -keys % 16, dtype=dtype)
        return _masked(zeros[..., :keys], mask)
