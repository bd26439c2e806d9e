"""Lightning's Trainer and Fabric."""

import socket

import pytest
import torch

from support import unchanged


def stay_on_loopback():
    """Under mpirun, Lightning puts its store at rank 0's host name."""
    socket.gethostname = lambda: "127.0.0.1"


def fabric_trains(folder):
    from lightning import Fabric

    stay_on_loopback()
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    losses = unchanged.losses_in_training(fabric.setup(unchanged.network()), fabric.backward)
    return fabric.all_reduce(torch.tensor(losses), reduce_op="mean").tolist()


def trainer_fits(folder):
    import lightning

    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = unchanged.network()

        def training_step(self, batch):
            loss = unchanged.loss_of(self.network)
            self.log("loss", loss, sync_dist=True)
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.2)

    stay_on_loopback()
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": folder}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(range(8)))
    return [*losses, trainer.callback_metrics["loss"].item()]


@unchanged.under_each_launcher
@pytest.mark.parametrize("program", [fabric_trains, trainer_fits])
def test_lightning(program, launcher):
    unchanged.check_beside_gloo(program, launcher, ("lightning",))
