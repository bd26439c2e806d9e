"""Kernels for one tile of the scores, which also return the softmax's denominator.

Operands are (batch, heads, positions, features), and key and value may have groups of heads. A
causal tile is square, since torch's kernels disagree on where another's diagonal lies. Backward is
given the result and the denominator of whole rows, so the gradients of the tiles add up.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

aten = torch.ops.aten


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums are kept in."""
    return torch.promote_types(dtype, torch.float32)


def with_heads(x: Tensor, heads: int) -> Tensor:
    """Repeats each head for all of its group."""
    if x.size(1) == heads:
        return x
    return x.unsqueeze(2).expand(-1, -1, heads // x.size(1), -1, -1).flatten(1, 2)


def choose(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> str:
    """The name of the fastest kernel that takes these, of those that sdpa_kernel allows."""
    if query.is_cpu:
        fits = dropout == 0 and value.size(-1) == query.size(-1)
        fits = fits and (mask is None or not mask.requires_grad)
        return "cpu" if fits and cuda.flash_sdp_enabled() else "unfused"  # The CPU's switch too.
    if query.is_cuda and dropout < 1 and (mask is None or mask.dtype in (torch.bool, query.dtype)):
        one_head = cuda.SDPAParams(
            query[:, :1], key[:, :1], value[:, :1], None, dropout, False, False
        )
        # torch pads other widths before it calls this kernel.
        if mask is None and query.size(-1) % 8 == 0 and cuda.can_use_flash_attention(one_head):
            return "flash"
        if cuda.can_use_efficient_attention(one_head):
            return "efficient"
    return "unfused"


@dataclass(frozen=True)
class Tile:
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    causal: bool


@dataclass(frozen=True)
class Softmax:
    """Rows of attention, which are `weighted / total`. The denominator is `exp(shift) * total`.

    A single logarithm would lose `total` beside the huge negative numbers that masks may add.
    """

    weighted: Tensor
    shift: Tensor
    total: Tensor


@dataclass(frozen=True)
class Kernel(ABC):
    scale: float
    dropout: float

    @abstractmethod
    def forward(self, tile: Tile) -> Softmax:
        """A row that the mask hides has `weighted` 0, and adds nothing to the denominator."""

    @abstractmethod
    def backward(self, tile: Tile, rows: Softmax, gradient: Tensor, of_mask: bool) -> list[Tensor]:
        """The gradients of query, key and value, and with `of_mask` that of the scores.

        `rows.weighted` is already divided. The generator is in the state that forward found.
        """


class _Unfused(Kernel):
    """Builds the scores, in float32 or wider. It takes any arguments."""

    def forward(self, tile: Tile) -> Softmax:
        scores = self._scores(tile)
        shift = scores.amax(-1, keepdim=True).clamp_min_(torch.finfo(scores.dtype).min)
        weights = scores.sub_(shift).exp_()
        total = weights.sum(-1, keepdim=True)
        if self.dropout:
            weights *= self._kept(weights)
        return Softmax(_product(weights, tile.value), shift, total)

    def backward(self, tile: Tile, rows: Softmax, gradient: Tensor, of_mask: bool) -> list[Tensor]:
        weights = self._scores(tile).sub_(rows.shift).exp_().div_(rows.total)
        gradient = gradient.to(weights.dtype)
        of_scores, dropped = _product(gradient, tile.value.mT), weights
        if self.dropout:
            dropped = self._kept(weights)
            of_scores *= dropped
            dropped *= weights
        of_scores.sub_((gradient * rows.weighted).sum(-1, keepdim=True)).mul_(weights)
        groups = tile.key.size(1)
        found = [
            _product(of_scores, tile.key).mul_(self.scale),
            _grouped(of_scores, groups).mT @ _grouped(self._scaled_query(tile), groups),
            _grouped(dropped, groups).mT @ _grouped(gradient, groups),
        ]
        return [*found, of_scores] if of_mask else found

    def _scaled_query(self, tile: Tile) -> Tensor:
        return tile.query.to(wide(tile.query.dtype)) * self.scale

    def _scores(self, tile: Tile) -> Tensor:
        scores = _product(self._scaled_query(tile), tile.key.mT)
        if tile.causal:
            later = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu_(1)
            return scores.masked_fill_(later, -math.inf)
        if tile.mask is None:
            return scores
        if tile.mask.dtype == torch.bool:
            return scores.masked_fill_(~tile.mask, -math.inf)
        return scores.add_(tile.mask)

    def _kept(self, weights: Tensor) -> Tensor:
        kept = weights.new_empty(weights.shape).bernoulli_(1 - self.dropout)
        return kept.div_(1 - self.dropout) if self.dropout < 1 else kept


def _grouped(x: Tensor, groups: int) -> Tensor:
    """The rows of a group's heads, one after another."""
    return x.reshape(x.size(0), groups, x.size(1) // groups * x.size(2), x.size(3))


def _product(by_head: Tensor, by_group: Tensor) -> Tensor:
    product = _grouped(by_head, by_group.size(1)) @ by_group.to(by_head.dtype)
    return product.view(*by_head.shape[:-1], by_group.size(-1))


class _Fused(Kernel):
    """One of torch's kernels, which give the denominator as its logarithm."""

    @abstractmethod
    def _call(self, tile: Tile, bias: Tensor | None) -> Any:
        """torch's results: the rows, their log-sum-exp, and what is particular to the kernel."""

    def forward(self, tile: Tile) -> Softmax:
        bias = self._bias(tile)
        weighted, logarithm, *_ = self._call(tile, bias)
        shift = logarithm[:, :, : tile.query.size(2), None]
        if bias is None:
            return Softmax(weighted, shift, shift.new_ones(()))
        most = bias.amax(-1, keepdim=True)
        # A mask such as finfo.min absorbs the scores, so that a row weighs those keys alike. It
        # also absorbs the logarithm of their number.
        is_absorbed = (shift == most) & (shift.abs() * torch.finfo(shift.dtype).eps > 32)
        total = torch.where(is_absorbed, (bias == most).sum(-1, keepdim=True, dtype=shift.dtype), 1)
        # For a hidden row the kernels give 0, which would count as a key with that score.
        return Softmax(weighted * total, shift.masked_fill(most == -math.inf, -math.inf), total)

    @staticmethod
    def _logarithm(rows: Softmax) -> Tensor:
        return (rows.shift + rows.total.log()).squeeze(-1).contiguous()

    @staticmethod
    def _bias(tile: Tile) -> Tensor | None:
        """The mask as an addend, with rows that are aligned as the GPU's kernel needs them."""
        mask, keys = tile.mask, tile.key.size(2)
        if mask is None:
            return None
        dtype = torch.promote_types(mask.dtype, tile.query.dtype)
        bias = mask.new_zeros(*mask.shape[:-1], keys + -keys % 16, dtype=dtype)[..., :keys]
        return bias.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else bias.copy_(mask)


class _CpuFlash(_Fused):
    def _call(self, tile: Tile, bias: Tensor | None) -> Any:
        return aten._scaled_dot_product_flash_attention_for_cpu(
            tile.query, tile.key, tile.value, 0.0, tile.causal, attn_mask=bias, scale=self.scale
        )

    def backward(self, tile: Tile, rows: Softmax, gradient: Tensor, of_mask: bool) -> list[Tensor]:
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(gradient, tile.query, tile.key, tile.value, rows.weighted, self._logarithm(rows)),
            *(0.0, tile.causal),
            attn_mask=self._bias(tile),
            scale=self.scale,
        )
        return list(found)


# With dropout, the two GPU kernels run forward again for their random state. Its format is theirs.


class _CudaFlash(_Fused):
    def _call(self, tile: Tile, bias: Tensor | None) -> Any:
        return aten._scaled_dot_product_flash_attention(
            tile.query, tile.key, tile.value, self.dropout, tile.causal, scale=self.scale
        )

    def backward(self, tile: Tile, rows: Softmax, gradient: Tensor, of_mask: bool) -> list[Tensor]:
        unused = [gradient.new_empty(shape, dtype=torch.uint64) for shape in [(2,), ()]]
        state = self._call(tile, None)[6:8] if self.dropout else unused
        found = aten._scaled_dot_product_flash_attention_backward(
            *(gradient, tile.query, tile.key, tile.value, rows.weighted, self._logarithm(rows)),
            *(None, None, tile.query.size(2), tile.key.size(2), self.dropout, tile.causal, *state),
            scale=self.scale,
        )
        return list(found)


class _CudaEfficient(_Fused):
    def _call(self, tile: Tile, bias: Tensor | None) -> Any:
        return aten._scaled_dot_product_efficient_attention(
            *self._operands(tile, bias), True, self.dropout, tile.causal, scale=self.scale
        )

    def backward(self, tile: Tile, rows: Softmax, gradient: Tensor, of_mask: bool) -> list[Tensor]:
        bias = self._bias(tile)
        unused = [torch.empty((), dtype=torch.int64, device="cpu")] * 2
        state = self._call(tile, bias)[2:] if self.dropout else unused
        # The kernel assumes the layouts that its own forward gives these two.
        result = rows.weighted.transpose(1, 2).contiguous().transpose(1, 2)
        logarithm = F.pad(self._logarithm(rows), (0, -result.size(2) % 32), value=math.inf)
        found = aten._scaled_dot_product_efficient_attention_backward(
            *(gradient, *self._operands(tile, bias), result, logarithm, *state),
            *(self.dropout, [True, True, True, of_mask], tile.causal),
            scale=self.scale,
        )
        found = list(found[: 3 + of_mask])
        if tile.key.size(1) != tile.query.size(1):
            groups, dtype = (tile.key.size(1), -1), wide(result.dtype)
            found[1:3] = [x.unflatten(1, groups).sum(2, dtype=dtype) for x in found[1:3]]
        return found

    @staticmethod
    def _operands(tile: Tile, bias: Tensor | None) -> list[Tensor | None]:
        """This kernel neither takes groups of heads nor broadcasts."""
        key, value = (with_heads(x, tile.query.size(1)) for x in (tile.key, tile.value))
        if bias is not None:
            bias = bias.expand(*tile.query.shape[:-1], -1)
        return [tile.query, key, value, bias]


KERNELS: dict[str, type[Kernel]] = {
    "unfused": _Unfused,
    "cpu": _CpuFlash,
    "flash": _CudaFlash,
    "efficient": _CudaEfficient,
}
