"""The callbacks under the real trainers, against a plain loop: with accumulation, a resume and DDP."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import regrow

STEPS, BATCH = 8, 8
PRUNING = {"method": "rigl", "every": 2, "final_density": 0.2, "prune_until": 0.6, "distribution": "global"}
TOKENS = torch.randint(20, (STEPS * BATCH, 5), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in TOKENS]


def bert():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.5}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=1, **sizes, **quiet))
    regrow.sparsify(model.double(), 0.7, exclude="classifier")  # in float64, so that rounding decides no cut
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def plain_loop(wrap=lambda model: model, share=slice(None)):
    model = bert()
    wrapped, optimizer = wrap(model), sgd(model)
    regrower = regrow.Regrower(wrapped, optimizer, STEPS, **PRUNING)
    for batch in DataLoader(DATA, BATCH):
        wrapped(**{key: tensor[share] for key, tensor in batch.items()}).loss.backward()
        optimizer.step()
        regrower.step()
        optimizer.zero_grad()
    return model.state_dict()


def under_transformers(folder, devices=1, resume=False):
    import transformers

    model = bert()
    arguments = transformers.TrainingArguments(
        str(folder),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH // 2 // devices,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    callbacks = [regrow.TransformersCallback(**PRUNING)]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=DATA, optimizers=(sgd(model), None), callbacks=callbacks
    )
    trainer.model_accepts_loss_kwargs = False  # BERT's loss is a mean over the micro-batch
    trainer.train(str(folder / "checkpoint-2") if resume else None)
    return model.state_dict()


def under_lightning(folder, devices=1, resume=False):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = bert()

        def train_dataloader(self):
            """An epoch is two steps, and each has data of its own."""
            data = DATA[2 * BATCH * self.current_epoch :][: 2 * BATCH]
            return DataLoader(data[self.global_rank :: devices], BATCH // 2 // devices)

        def training_step(self, batch):
            return self.net(**batch).loss

        def configure_optimizers(self):
            return sgd(self)

    module, saving = Module(), lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=STEPS // 2,
        accumulate_grad_batches=2,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        callbacks=[regrow.LightningCallback(**PRUNING), saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, ckpt_path=folder / "step=2.ckpt" if resume else None)
    return module.net.state_dict()


@pytest.mark.parametrize("train", [under_transformers, under_lightning])
def test_a_trainer_that_accumulates_and_resumes_ends_as_a_plain_loop_does(tmp_path, train):
    pytest.importorskip("accelerate" if train is under_transformers else "lightning")
    expected, whole = plain_loop(), train(tmp_path)
    assert sum(len(tensor) for name, tensor in whole.items() if name.endswith("values")) == 116  # a fifth of 576
    torch.testing.assert_close(whole, expected)
    torch.testing.assert_close(train(tmp_path, resume=True), whole, rtol=0, atol=0)


@pytest.mark.slow
def test_two_ranks_end_as_one_does(tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("lightning")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*launch, "--nproc-per-node=2", __file__, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = plain_loop()
    for rank in range(2):
        results = torch.load(tmp_path / f"rank{rank}.pt")
        assert results.pop("hooked steps") == STEPS
        torch.testing.assert_close(results, dict.fromkeys(results, expected))


def on_two_ranks(folder):
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {"hooked steps": 0}

    def counting(group, bucket):
        results["hooked steps"] += bucket.is_last()
        return allreduce_hook(group, bucket)

    def hooked(model):
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, process_group=dist.new_group())
        wrapped.register_comm_hook(None, counting)
        return wrapped

    for name, wrap in {"hooked": hooked, "static": partial(DistributedDataParallel, static_graph=True)}.items():
        results[name] = plain_loop(wrap, slice(rank, None, 2))
    for train in (under_transformers, under_lightning):
        for resume in (False, True):
            results[f"{train.__name__}, {resume=}"] = train(folder / train.__name__, devices=2, resume=resume)
            dist.barrier()
    torch.save(results, folder / f"rank{rank}.pt")
    dist.barrier()
    os._exit(0)  # gloo's threads may abort an interpreter that shuts down this soon after a collective


if __name__ == "__main__":
    on_two_ranks(Path(sys.argv[1]))
