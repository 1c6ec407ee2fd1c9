"""Each epoch is new and a resumed run is exact, under the libraries that people train with."""

from itertools import islice

import lightning
import pytest
import torch
import transformers
from torchdata.stateful_dataloader import StatefulDataLoader
from trainers.ranks import on_two_ranks

import genobeam

pytestmark = pytest.mark.filterwarnings("ignore")
AUGMENTED = {"shift": 7, "reverse_complement": True, "features": ["label", "start"]}
TRAIN = list(range(24, 48))
EPOCHS = 3


def pairs(batch):
    """Each record's number, and its start, which shows its shift."""
    return torch.stack([batch["label"], batch["start"]], dim=1).tolist()


def check_epochs(ranks):
    """Every epoch has each record once, in a new order and with new shifts."""
    steps = len(ranks[0]) // EPOCHS
    epochs = [
        [tuple(pair) for seen in ranks for batch in seen[at : at + steps] for pair in batch]
        for at in range(0, len(ranks[0]), steps)
    ]
    orders = [tuple(label for label, _ in epoch) for epoch in epochs]
    assert [sorted(order) for order in orders] == [TRAIN] * EPOCHS
    assert len(set(orders)) == len(set(map(frozenset, epochs))) == EPOCHS


@pytest.mark.parametrize("kind", ["stateful", "stream", "records"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_loader_resumes_anywhere(folder, kind, workers, persistent):
    dataset = genobeam.open_dataset(folder, fold=0)

    def make():
        options = {"num_workers": workers, "persistent_workers": persistent}
        if kind == "records":
            records = dataset.records("train", **AUGMENTED)
            return genobeam.torch_loader(records, batch_size=5, shuffle=True, **options)
        reader = dataset.torch("train", batch_size=5, shuffle=True, **AUGMENTED)
        loader = StatefulDataLoader if kind == "stateful" else genobeam.torch_loader
        return loader(reader, batch_size=None, **options)

    unbroken, seen, states = make(), [], []
    for _ in range(EPOCHS):
        for batch in unbroken:
            seen.append(pairs(batch))
            states.append((len(seen), unbroken.state_dict()))
        states.append((len(seen), unbroken.state_dict()))
    check_epochs([seen])
    for done, state in states[6:12:2] + states[11:12]:  # the last two are at an epoch's end
        resumed = make()
        resumed.load_state_dict(state)
        rest = (pairs(batch) for _ in range(EPOCHS) for batch in resumed)
        assert list(islice(rest, len(seen) - done)) == seen[done:]


def test_a_plain_loaders_workers_leave_no_state_to_save(folder):
    reader = genobeam.open_dataset(folder).torch("fold0")
    next(iter(torch.utils.data.DataLoader(reader, num_workers=1)))
    with pytest.raises(genobeam.InputError, match="workers read ahead"):
        reader.state_dict()


class Module(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []
        self.make_loader = make_loader

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch):
        self.seen.append(pairs(batch))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("kind", ["stream", "records"])
def test_lightning(folder, tmp_path, kind):
    dataset = genobeam.open_dataset(folder, fold=0)
    checkpoint = lightning.pytorch.callbacks.ModelCheckpoint

    def fit(rank, callbacks, resume=None):
        def make_loader():
            workers = {"num_workers": 2, "persistent_workers": True}
            if kind == "records":
                records = dataset.records("train", **AUGMENTED)
                return genobeam.torch_loader(records, batch_size=3, shuffle=True, **workers)
            share = {"rank": rank, "world_size": 2}
            reader = dataset.torch("train", batch_size=3, shuffle=True, **share, **AUGMENTED)
            return genobeam.torch_loader(reader, batch_size=None, **workers)

        module = Module(make_loader)
        lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=EPOCHS,
            callbacks=callbacks,
            enable_checkpointing=bool(callbacks),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, ckpt_path=resume)
        return module.seen

    def run(rank):
        by_step = checkpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        by_epoch = checkpoint(tmp_path, "{epoch}", save_top_k=-1)
        unbroken = fit(rank, [by_step, by_epoch])
        names = ("step=5", "step=8", "epoch=0")
        return [unbroken, *(fit(rank, [], tmp_path / f"{name}.ckpt") for name in names)]

    ranks = on_two_ranks(run, tmp_path)
    check_epochs([unbroken for unbroken, *_ in ranks])
    for unbroken, *resumed in ranks:
        assert resumed == [unbroken[5:], unbroken[8:], unbroken[4:]]


@pytest.mark.parametrize("workers", [0, 2])
def test_lightning_with_a_plain_loader_augments_each_epoch_anew(folder, tmp_path, workers):
    records = genobeam.open_dataset(folder, fold=0).records("train", **AUGMENTED)

    def run(rank):
        options = {"batch_size": 3, "shuffle": True, "num_workers": workers}
        module = Module(lambda: torch.utils.data.DataLoader(records, **options))
        lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, barebones=True
        ).fit(module)
        return module.seen

    check_epochs(on_two_ranks(run, tmp_path))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, label, start):
        self.seen.append(pairs({"label": label, "start": start}))
        return {"loss": self.weight.sum()}


class SetEpoch(transformers.TrainerCallback):
    """As docs/how-to/training.md gives it."""

    def __init__(self, records):
        self.records = records

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.records.set_epoch(int(state.epoch))


@pytest.mark.parametrize("kind", ["stream", "records"])
def test_the_hugging_face_trainer(folder, tmp_path, kind):
    dataset = genobeam.open_dataset(folder, fold=0)

    def train(resume=None):
        if kind == "records":
            data = dataset.records("train", **AUGMENTED)
        else:
            data = dataset.torch("train", shuffle=True, **AUGMENTED)
        arguments = transformers.TrainingArguments(
            tmp_path / "run",
            per_device_train_batch_size=3,
            num_train_epochs=EPOCHS,
            dataloader_num_workers=2,
            dataloader_persistent_workers=True,
            save_strategy="no" if resume else "steps",
            save_steps=1,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        model = Model()
        trainer = transformers.Trainer(
            model,
            arguments,
            data_collator=torch.utils.data.default_collate,
            train_dataset=data,
            callbacks=[SetEpoch(data)] if kind == "records" else [],
        )
        trainer.train(resume and str(tmp_path / "run" / resume))
        return model.seen

    def run(rank):
        return [train(), train("checkpoint-5"), train("checkpoint-8")]

    ranks = on_two_ranks(run, tmp_path)
    check_epochs([unbroken for unbroken, *_ in ranks])
    for unbroken, *resumed in ranks:
        assert resumed == [unbroken[5:], unbroken[8:]]


@pytest.mark.parametrize("kind", ["stream", "records", "subset"])
def test_a_loader_follows_an_epoch_that_was_set_on_its_source(folder, kind):
    def first_pass(source_epoch, epoch):
        dataset = genobeam.open_dataset(folder, fold=0)
        if kind == "stream":
            source = dataset.torch("train", batch_size=6, epoch=epoch, **AUGMENTED)
            loader = genobeam.torch_loader(source, batch_size=None)
        else:
            source = dataset.records("train", epoch=epoch, **AUGMENTED)
            given = torch.utils.data.Subset(source, range(12)) if kind == "subset" else source
            loader = genobeam.torch_loader(given, batch_size=6, sampler=range(12))
        if source_epoch:
            source.set_epoch(source_epoch)
        return list(map(pairs, loader))

    assert first_pass(1, 0) == first_pass(0, 1) != first_pass(0, 0)


def test_a_place_in_other_records_is_refused(folder):
    dataset = genobeam.open_dataset(folder, fold=0)
    loader = genobeam.torch_loader(dataset.records("train", **AUGMENTED), batch_size=5)
    next(iter(loader))
    other = genobeam.torch_loader(dataset.records("test", **AUGMENTED), batch_size=5)
    with pytest.raises(genobeam.InputError, match="cannot resume"):
        other.load_state_dict(loader.state_dict())
