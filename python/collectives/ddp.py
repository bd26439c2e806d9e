"""Communication hooks for DistributedDataParallel."""

import torch
import torch.distributed as dist

from collectives._api._arguments import HALF_TYPES
from collectives._api._functional import all_reduce

__all__ = ["bf16_hook"]


def bf16_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket in place, with bfloat16 on the wire and the sums in float32.

    Register it with `model.register_comm_hook(group, bf16_hook)`, where `group` is the model's
    process group, or None for the default one.
    """
    # DDP's Python reducer, for compiled code, passes a gradient and its parameter. It waits for no
    # future, so the average must be in place on return.
    in_buckets = not isinstance(bucket, tuple)
    gradients = bucket[0] if isinstance(bucket, tuple) else bucket.buffer()
    if gradients.is_sparse:
        gradients.div_(dist.get_world_size(group))
        work = dist.all_reduce(gradients, group=group, async_op=in_buckets)
        if not in_buckets:
            return gradients  # type: ignore[return-value]
        return work.get_future().then(lambda summed: summed.value()[0])  # type: ignore[no-any-return]
    if gradients.dtype not in (torch.float32, *HALF_TYPES):
        raise TypeError(
            "densecoll: bf16_hook takes gradients of float32, bfloat16 or float16, but the model "
            f"has some of {gradients.dtype}."
        )
    # float16 is as narrow already, and bfloat16 would drop three of its bits.
    wire_dtype = torch.bfloat16 if gradients.dtype == torch.float32 else gradients.dtype
    with torch.no_grad():
        pending = all_reduce(
            gradients,
            op=dist.ReduceOp.AVG,
            group=group,
            out=gradients,
            wire_dtype=wire_dtype,
            async_op=in_buckets,
        )
    return pending.get_future() if in_buckets else pending  # type: ignore[no-any-return]
