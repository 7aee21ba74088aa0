"""Scripts written for one device, on two ranks: their loaders, their odd models, and torch4keras' class names."""

import contextlib
import copy
import io
import random
from unittest.mock import patch

import pytest
import torch
from rank_models import (
    Tagger,
    VectorToy,
    assert_near,
    backend_for,
    engines,
    error_of,
    rank,
    tagged,
    tagger_on,
    toy_on,
    toy_weight,
    train_tagger,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset
from toys import Recorder, mean_output, toy_batches

import stoker
from stoker import Callback, Trainer
from stoker.backends import parallel
from stoker.backends.ddp import DDP_OPTIONS
from stoker.optim.build import build_optimizer

pytestmark = pytest.mark.slow

EXACT = engines("ddp", "fsdp", "accelerate")


def numbers(size):
    return TensorDataset(torch.arange(size).float(), torch.zeros(size))


class ShuffledStream(IterableDataset):
    def __iter__(self):
        return (numbers(8)[index] for index in random.sample(range(8), 8))


LOADERS = {
    "shuffled": lambda: DataLoader(numbers(8), 2, shuffle=True),
    "with workers": lambda: DataLoader(numbers(8), 2, shuffle=True, num_workers=1, multiprocessing_context="fork"),
    "distributed sampler": lambda: DataLoader(numbers(8), 2, sampler=DistributedSampler(numbers(8))),
    "stream": lambda: DataLoader(ShuffledStream(), 2),
}


def items_by_epoch(kind):
    stoker.seed_everything(rank())
    trainer, recorder = toy_on("auto"), Recorder()
    trainer.fit(LOADERS[kind](), epochs=2, verbose=0, callbacks=recorder)
    seen = torch.cat(recorder.micro_batches).tolist()
    return seen[:4], seen[4:]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_is_split_between_ranks_and_reshuffled_each_epoch(pair, kind):
    first, second = (zero + one for zero, one in zip(*pair(items_by_epoch, kind), strict=True))
    assert sorted(first) == sorted(second) == list(range(8))
    assert first != second


def evaluate_five(form):
    toy = VectorToy()
    nn.init.ones_(toy.w)
    trainer = stoker.AccelerateTrainer(toy) if form == "prepared" else Trainer(toy)
    trainer.compile(mean_output)
    loader = DataLoader(numbers(5), 2, sampler=DistributedSampler(numbers(5)) if form == "padded" else None)
    forms = {
        "list": list,
        "generator": iter,
        "prepared": getattr(trainer, "prepare", None),
        "padded": lambda same: same,
    }
    return trainer.evaluate(forms[form](loader))["loss"]


@pytest.mark.parametrize("form", ["list", "generator", "padded", pytest.param("prepared", marks=pytest.mark.sweep)])
def test_no_form_of_loader_counts_an_example_twice(pair, form):
    assert pair(evaluate_five, form) == [2.0, 2.0]


class Moody(Tagger):
    """One layer serves only rows that begin with 3, so often one rank alone uses it. Another is never used."""

    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(1, 11), nn.Linear(3, 3)

    def forward(self, ids):
        scores, is_rare = super().forward(ids), (ids[:, :1] == 3).float()
        return scores + (self.rare(is_rare) * is_rare)[..., None] if is_rare.any() else scores


class Unfreeze(Callback):
    def on_epoch_end(self, global_step, epoch, logs):
        self.model.blocks[0].norm.requires_grad_(True)


def muon(model):
    return build_optimizer(model, "muon", learning_rate=0.01, weight_decay=0.1, eps=1e-4)


@pytest.mark.parametrize("backend", EXACT)
@pytest.mark.parametrize(
    "options",
    [{"model": Moody}, {"callbacks": [Unfreeze()]}, {"optimizer": muon}],
    ids=["unused parameters", "unfreezing", "muon"],
)
def test_odd_training_equals_one_process(pair, backend, options):
    together = pair(train_tagger, backend, **options)[0]
    assert_near(together["weights"], train_tagger("auto", **copy.deepcopy(options))["weights"])


class CallsTheModuleItself(Trainer):
    def train_step(self, train_X, train_y):
        output = self.unwrap_model()(train_X)
        loss = self.criterion(output, train_y)
        self.backward_of(loss)
        return output, loss, {}


def fit_with_own_step(backend, wrapped, calls_backward):
    toy = VectorToy()
    trainer = CallsTheModuleItself(DistributedDataParallel(toy) if wrapped else toy)
    trainer.backward_of = torch.Tensor.backward if calls_backward else trainer.loss_backward
    trainer.compile(mean_output, torch.optim.SGD(toy.parameters(), lr=1), backend=backend_for(backend))
    trainer.fit(toy_batches([1], [3], [5], [7]), verbose=0)
    return toy_weight(trainer)


def test_a_step_that_calls_the_bare_module_is_still_exchanged(pair, backend):
    assert pair(fit_with_own_step, backend, False, False) == [-8.0, -8.0]


@pytest.mark.parametrize(("wrapped", "calls_backward"), [(True, False), (False, True)])
def test_a_step_that_goes_around_ddp_is_still_exchanged(pair, wrapped, calls_backward):
    assert pair(fit_with_own_step, "ddp", wrapped, calls_backward) == [-8.0, -8.0]


def fit_weight_of_the_loss(backend):
    toy, shift = VectorToy(), nn.Parameter(torch.tensor(float(rank())))
    trainer = Trainer(toy)
    optimizer = torch.optim.SGD([toy.w, shift], lr=1)
    trainer.compile(lambda output, y: (output + shift * y).mean(), optimizer, backend=backend)
    trainer.fit([(torch.ones(1), torch.tensor([value])) for value in (1.0, 5.0)], verbose=0)
    return shift.item()


@pytest.mark.parametrize("backend", EXACT)
def test_parameters_outside_the_model_do_not_drift(pair, backend):
    assert pair(fit_weight_of_the_loss, backend) == [-3.0, -3.0]


def overflow_on_second_rank(backend):
    trainer, recorder = toy_on(backend, mixed_precision="fp16"), Recorder()
    trainer.fit(toy_batches([1], [1e38 if rank() else 1], [2 + rank()]), verbose=0, callbacks=recorder)
    return toy_weight(trainer), trainer.skipped_steps, trainer.backend.scaler.get_scale()


@pytest.mark.parametrize("backend", [*EXACT, *engines("zero0")])
def test_an_fp16_overflow_on_one_rank_lowers_the_scale_on_both(pair, backend):
    assert pair(overflow_on_second_rank, backend) == [(-3.5, 1, 2.0**15)] * 2


def count_exchanges(backend, accumulation):
    trainer = tagger_on(backend, batches_per_update=2 * accumulation)
    loader = DataLoader(torch.utils.data.Subset(tagged(), [1, 2] * 8), 1)
    trainer.fit(loader, max_steps=1, verbose=0)
    with torch.profiler.profile() as profile:
        trainer.fit(loader, max_steps=1, verbose=0)
    return sum(event.name.startswith("c10d::") and "reduce" in event.name for event in profile.events())


@pytest.mark.parametrize("backend", [*EXACT, *engines("zero0", "zero1")])
def test_gradients_are_exchanged_once_per_update(pair, backend):
    assert pair(count_exchanges, backend, 4) == pair(count_exchanges, backend, 1) != [0, 0]


def build_different_models():
    return error_of(Trainer(nn.Linear(1, 1 + rank())).compile, mean_output)


def test_ranks_with_different_models_are_refused(pair):
    assert all("InputError: The ranks have built different models" in error for error in pair(build_different_models))


def fit_under_name(name, **options):
    toy = VectorToy()
    trainer = getattr(stoker, name)(toy, **options)
    trainer.compile(loss=mean_output, optimizer=torch.optim.SGD(toy.parameters(), lr=1), grad_accumulation_steps=2)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        trainer.fit(toy_batches([4], [1, 1, 1], [3, 3], [1, 2]))
    return toy_weight(trainer), "loss" in printed.getvalue()


@pytest.mark.parametrize(
    ("name", "options", "shown"),
    [
        ("BaseModelDDP", {}, [True, False]),
        ("TrainerDDP", {"master_rank": 1, "find_unused_parameters": True}, [False, True]),
        ("BaseModelDDP", {"master_rank": [0, 1]}, [True, True]),
        ("AccelerateTrainer", {}, [True, False]),
        ("AccelerateTrainer", {"gradient_accumulation_steps": 2}, [True, False]),
        ("DeepSpeedTrainer", {"config_path": {"zero_optimization": {"stage": 1}}}, [True, False]),
    ],
)
@pytest.mark.sweep
def test_the_named_trainers_give_the_exact_update_and_print_on_the_master(pair, name, options, shown):
    assert pair(fit_under_name, name, **options) == [(-2.0, shows) for shows in shown]


def test_a_master_rank_that_does_not_exist_is_refused(pair):
    error, _ = pair(error_of, fit_under_name, "BaseModelDDP", master_rank=2)
    assert "master_rank must be one or more ranks from 0 to 1" in error


@pytest.mark.sweep
def test_accelerate_settings_that_contradict_the_trainer_name_both(pair):
    error, _ = pair(error_of, fit_under_name, "AccelerateTrainer", gradient_accumulation_steps=3)
    assert "gradient_accumulation_steps=3" in error
    assert "grad_accumulation_steps=2" in error


@pytest.mark.parametrize("name", ["BaseModelDP", "TrainerDP"])
def test_data_parallel_trains_and_saves_plain_names(name, tmp_path):
    toy = VectorToy()
    model = getattr(stoker, name)(toy)
    model.compile(loss=mean_output, optimizer=torch.optim.SGD(model.parameters(), lr=1), grad_accumulation_steps=2)
    model.fit(toy_batches([4], [1, 1, 1]), verbose=0)
    model.save_weights(tmp_path / "weights.pt")
    assert isinstance(model, nn.DataParallel)
    assert torch.load(tmp_path / "weights.pt") == {"w": -1.75}


class Chain(nn.Sequential):
    def forward(self, x):  # The compiler leaves torch's own alone.
        for layer in self:
            x = layer(x)
        return x


def graphs_and_weights(is_compiled):
    torch.manual_seed(0)
    net, graphs = Chain(*(nn.Linear(64, 64) for _ in range(4))), []
    if is_compiled:
        net.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    trainer = Trainer(net)
    trainer.compile(nn.MSELoss(), torch.optim.SGD(net.parameters(), lr=1), grad_accumulation_steps=2, self_check=False)
    with patch.dict(DDP_OPTIONS, bucket_cap_mb=0.01), patch("torch.distributed._DEFAULT_FIRST_BUCKET_BYTES", 10**4):
        trainer.fit([(x, -x) for x in torch.randn(8, 2, 64)], verbose=0)
    return len(graphs), net.state_dict()


@pytest.mark.sweep
def test_a_compiled_graph_is_cut_at_ddp_s_buckets_so_that_their_exchange_overlaps_the_backward_pass(pair):
    (graphs, weights), (_, expected) = (pair(graphs_and_weights, is_compiled)[0] for is_compiled in (True, False))
    assert graphs == 4
    torch.testing.assert_close(weights, expected)


def types_after_moving(wrap):
    """A change of type stands in for the move from the first GPU to the rank's own."""
    net, loss = nn.Linear(2, 2), nn.CrossEntropyLoss(torch.ones(2))
    with patch.multiple(parallel, FIRST_GPU=torch.device("cpu"), own_gpu=lambda: torch.float64):
        Trainer(wrap(net)).compile(loss, torch.optim.SGD(net.parameters()))
    return net.weight.dtype, loss.weight.dtype


def test_a_compiled_model_and_a_loss_s_class_weights_move_to_the_rank_s_own_gpu(pair):
    assert pair(types_after_moving, torch.compile)[1] == (torch.float64, torch.float64)
    assert pair(types_after_moving, nn.parallel.DistributedDataParallel)[1] == (torch.float32, torch.float64)
