"""Operations on DTensors that equal the unsharded ones, forward and backward."""

from collectives.dtensor._attention import scaled_dot_product_attention
from collectives.dtensor._enable import enable
from collectives.dtensor._interpolate import interpolate
from collectives.dtensor._redistribute import redistribute
from collectives.dtensor._squeeze import squeeze
from collectives.dtensor._transformers import shard_sequence

__all__ = [
    "enable",
    "interpolate",
    "redistribute",
    "scaled_dot_product_attention",
    "shard_sequence",
    "squeeze",
]
