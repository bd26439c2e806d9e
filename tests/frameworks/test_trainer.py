"""Hugging Face's Trainer."""

import torch

from support.llama import VOCABULARY, tiny_llama
from support.unchanged import check_beside_gloo, under_each_launcher

IMPORTS = ("transformers.trainer", "transformers.models.llama.modeling_llama")


def trains_saves_and_evaluates(folder):
    from transformers import Trainer, TrainingArguments

    model = tiny_llama()
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(VOCABULARY, (29, 12))]
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=3,
        learning_rate=1e-2,
        max_steps=5,
        save_steps=3,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:7])
    return [trainer.train().training_loss, trainer.evaluate()["eval_loss"]]


@under_each_launcher
def test_trainer(launcher):
    check_beside_gloo(trains_saves_and_evaluates, launcher, IMPORTS)
