"""accelerate."""

import torch

from support.unchanged import check_beside_gloo, losses_in_training, network, under_each_launcher


def trains_and_gathers(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    losses = losses_in_training(accelerator.prepare(network()), accelerator.backward)
    accelerator.wait_for_everyone()
    return accelerator.gather(torch.tensor(losses)).tolist()


@under_each_launcher
def test_accelerate(launcher):
    check_beside_gloo(trains_and_gathers, launcher, ("accelerate",))
