"""Lightning with no adapter. One job makes every run, and the tests read what it saw."""

import sys

import pytest
import torch

from dataloader.torch import DataLoader
from tests.support.ranks import WORLDS, in_our_worker, on_ranks

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="workers are known by /proc"),
    pytest.mark.slow,
]

SIZE, BATCH, EPOCHS = 24, 3, 3


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {"index": index, "ours": in_our_worker()}


def job(folder):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, kind, **options):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            self.kind, self.options = kind, options
            self.seen = {"train": [], "validate": [], "predict": [], "ours": []}

        def loader(self, **options):
            return self.kind(Rows(), batch_size=BATCH, num_workers=2, **options, **self.options)

        def train_dataloader(self):
            return self.loader(shuffle=True)

        def val_dataloader(self):
            return self.loader()

        def step(self, stage, batch):
            self.seen[stage].append(batch["index"].tolist())
            self.seen["ours"] += batch["ours"].tolist()
            return self.layer(batch["index"].float()[:, None]).square().mean()

        def training_step(self, batch):
            return self.step("train", batch)

        def validation_step(self, batch):
            self.step("validate", batch)

        def predict_step(self, batch):
            self.step("predict", batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-4)

    world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    steps = SIZE // BATCH // world

    def trainer(*callbacks, **options):
        return lightning.Trainer(
            accelerator="cpu",
            devices=world,
            strategy="ddp" if world > 1 else "auto",
            max_epochs=EPOCHS,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=folder,
            **options,
        )

    def whole(kind, **options):
        lightning.seed_everything(0, workers=True)
        model = Model(kind, **options)
        running = trainer(check_val_every_n_epoch=EPOCHS)
        running.fit(model)
        running.validate(model, verbose=False)
        running.predict(model, model.loader())
        return model.seen

    def train(*callbacks, seed=0, checkpoint=None):
        lightning.seed_everything(0)  # the DistributedSampler's seed
        torch.manual_seed(seed)
        model = Model(DataLoader)
        trainer(*callbacks, limit_val_batches=0).fit(model, ckpt_path=checkpoint)
        return model.seen

    def saver(name, **when):
        return lightning.pytorch.callbacks.ModelCheckpoint(folder, name, save_top_k=-1, **when)

    def resume(name):
        # Another torch seed, so that a random order can only come from the checkpoint.
        return train(seed=1, checkpoint=folder / f"{name}.ckpt")

    return {
        "steps": steps,
        "torch": whole(torch.utils.data.DataLoader),
        "ours": whole(DataLoader),
        "persistent": whole(DataLoader, persistent_workers=True),
        "unbroken": train(saver("{step}", every_n_train_steps=1), saver("{epoch}")),
        "mid_epoch": resume(f"step={steps + 2}"),
        "last_step": resume(f"step={steps}"),
        "epoch_end": resume("epoch=0"),
    }


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    return on_ranks(job, "import lightning", tmp_path_factory.mktemp("lightning"))


@pytest.fixture(params=WORLDS, ids="{} ranks".format)
def ranks(request, worlds):
    return worlds[request.param]


def samples(batches):
    return sorted(index for batch in batches for index in batch)


def test_our_workers_make_every_batch(ranks):
    for rank in ranks:
        assert set(rank["torch"]["ours"]) == {False}
        for run in ("ours", "persistent", "unbroken", "mid_epoch", "last_step", "epoch_end"):
            assert set(rank[run]["ours"]) == {True}


@pytest.mark.parametrize("stage", ["train", "validate", "predict"])
def test_batches_are_torchs(ranks, stage):
    for rank in ranks:
        assert rank["ours"][stage] == rank["torch"][stage] != []


@pytest.mark.parametrize("run", ["ours", "persistent"])
def test_ranks_share_out_each_epoch_in_a_new_order(ranks, run):
    steps = ranks[0]["steps"]
    epochs = [
        [batch for rank in ranks for batch in rank[run]["train"][start : start + steps]]
        for start in range(0, EPOCHS * steps, steps)
    ]
    assert [samples(epoch) for epoch in epochs] == [list(range(SIZE))] * EPOCHS
    assert epochs[0] != epochs[1] != epochs[2]
    assert samples(batch for rank in ranks for batch in rank[run]["predict"]) == list(range(SIZE))


def test_resume_mid_epoch(ranks):
    for rank in ranks:
        steps, resumed = rank["steps"], rank["mid_epoch"]["train"]
        assert resumed[: steps - 2] == rank["unbroken"]["train"][steps + 2 : 2 * steps]
        assert len(resumed) == 2 * steps - 2


@pytest.mark.parametrize("run", ["last_step", "epoch_end"])
def test_resume_between_epochs_loses_no_epoch(ranks, run):
    batches = [batch for rank in ranks for batch in rank[run]["train"]]
    assert samples(batches) == sorted([*range(SIZE)] * (EPOCHS - 1))
