"""`register_trainer` on Hugging Face's Trainer, Accelerate and Lightning."""

import os
import pickle
import warnings
from unittest import mock

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, DistributedSampler

import gradcomp
from tests.scenarios.models import Net, assert_close, momentum_sgd, sparse, weights
from tests.scenarios.registry import Registry
from tests.scenarios.world import World, assert_same, lossless, noise

OWN = Registry()
scenario = OWN.scenario
STEPS, SAVED_AT = 8, 4


def connect():
    warnings.simplefilter("ignore")
    os.environ["ACCELERATE_USE_CPU"] = "1"
    dist.init_process_group("gloo")
    return World


def with_transformers(method, folder, resume=None, **options):
    trainer = transformers_trainer(method, folder, **options)
    trainer.train(resume and str(resume / f"checkpoint-{SAVED_AT}"))
    return weights(trainer.model)


def transformers_trainer(method, folder, **options):
    torch.manual_seed(0)
    shape = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).double()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    examples = [{"input_ids": each, "labels": each} for each in torch.randint(50, (100, 8))]
    trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    if method is not None:
        gradcomp.register_trainer(trainer, method)
    return trainer


def with_accelerate(method, folder, resume=None):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = Net()
    model, optimizer = accelerator.prepare(model, momentum_sgd(model.parameters()))
    if method is not None:
        gradcomp.register_trainer(accelerator, method)
    if resume:
        accelerator.load_state(resume)
    for batch in range(2 * SAVED_AT if resume else 0, 2 * STEPS):
        if batch == 2 * SAVED_AT and not resume:
            accelerator.save_state(folder)
        with accelerator.accumulate(model):
            accelerator.backward(model(accelerator.process_index, batch))
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


class Module(lightning.LightningModule):
    renews = False

    def __init__(self, automatic):
        super().__init__()
        self.net, self.automatic_optimization = Net(), automatic

    def training_step(self, batch):
        loss = self.net.loss(batch)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def on_train_epoch_start(self):
        if self.renews:
            self.trainer.strategy.setup_optimizers(self.trainer)

    def configure_optimizers(self):
        return momentum_sgd(self.parameters())


def with_lightning(method, folder, resume=None, automatic=True):
    passes = 2 if automatic else 1
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy="ddp",
        max_epochs=STEPS // SAVED_AT,
        accumulate_grad_batches=passes,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if method is not None:
        gradcomp.register_trainer(trainer, method)
        assert type(pickle.loads(pickle.dumps(trainer.callbacks[0]))).__name__ == "Compression"
    module = Module(automatic)
    (inputs,) = noise([(SAVED_AT * passes * trainer.world_size, 12)], dtype=torch.float64)
    path = resume and resume / f"step={SAVED_AT}.ckpt"
    loader = DataLoader(inputs, sampler=DistributedSampler(inputs, shuffle=False))
    trainer.fit(module, loader, ckpt_path=path, weights_only=True)
    return weights(module)


def with_lightning_by_hand(*arguments):
    return with_lightning(*arguments, automatic=False)


RUNS = {
    run.__name__: run
    for run in (with_transformers, with_accelerate, with_lightning, with_lightning_by_hand)
}


@scenario(*RUNS)
def full_density_equals_the_trainer_alone(world, run):
    method, folder = lossless("DGC"), world.folder / f"full-{run}"
    assert_close(RUNS[run](method, folder), RUNS[run](None, folder / "dense"))
    stats = method.stats()
    assert (stats.steps, stats.skipped_steps) == (STEPS, 0)

    dist.barrier()
    method = sparse("DGC")  # from a checkpoint that has no state of ours
    world.assert_agreed(RUNS[run](method, folder / "later", folder / "dense"))
    assert method.stats().steps == STEPS - SAVED_AT


@scenario(*RUNS)
def the_trainers_checkpoint_resumes_exactly(world, run):
    for name in ("DGC", "PowerSGD"):
        folder = world.folder / f"{name}-{run}"
        first, second = (sparse(name, warmup_steps=6 if name == "DGC" else 0) for _ in range(2))
        expected = RUNS[run](first, folder)
        world.assert_agreed(expected)
        assert first.stats().ratio > 1.5
        assert_same(RUNS[run](second, folder / "resumed", folder), expected)
        assert second.stats().steps == STEPS - SAVED_AT


@scenario("with_transformers", "with_accelerate", "with_lightning")
def auto_sees_the_optimizer_and_its_plan_is_in_the_checkpoint(world, run):
    folder, first, second = world.folder / f"Auto-{run}", gradcomp.Auto(), gradcomp.Auto()
    expected = RUNS[run](first, folder)
    (decision,) = first.decisions()
    assert decision.facts.family == ("Adam" if run == "with_transformers" else "SGD")
    dist.barrier()
    assert_same(RUNS[run](second, folder / "resumed", folder), expected)
    assert second.decisions() == [decision]


@scenario()
def a_trainer_may_train_again(world):
    method, folder = sparse("TopK"), world.folder / "again"
    trainer = transformers_trainer(method, folder, gradient_checkpointing=True)
    trainer.train()
    expected = weights(trainer.model)
    dist.barrier()
    trainer.train(str(folder / f"checkpoint-{SAVED_AT}"))
    assert_same(weights(trainer.model), expected)
    trainer.train()
    assert [stream["steps"] for stream in method.state_dict()["streams"]] == [STEPS]


@scenario()
def lightning_may_set_up_new_optimizers(world):
    with mock.patch.object(Module, "renews", True):
        actual = with_lightning(lossless("DGC"), world.folder / "renewed")
        assert_close(actual, with_lightning(None, world.folder / "renewed, dense"))


@scenario()
def the_default_is_the_setting_for_adamw(world):
    trainer = transformers_trainer(None, world.folder / "default")
    method = gradcomp.register_trainer(trainer)
    trainer.train()
    assert (type(method), method.rank, method.stats().steps) == (gradcomp.PowerSGD, 32, STEPS)


@scenario()
def misuse_of_a_trainer_is_named(world):
    with pytest.raises(TypeError, match="expected a transformers Trainer"):
        gradcomp.register_trainer(Net(), gradcomp.DGC())
    with pytest.raises(ValueError, match="prepare"):
        gradcomp.register_trainer(accelerate.Accelerator(cpu=True), gradcomp.DGC())
    with pytest.raises(ValueError, match="already compresses, with TopK"):
        gradcomp.register_trainer(
            transformers_trainer(gradcomp.TopK(), world.folder), sparse("DGC")
        )
