"""Direct preference optimisation (Rafailov and others, 2023): its loss, and the reference model's scores."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.dataset import ChatDataset
from stoker.data.chat.loading import ChatData
from stoker.data.loader import SeekableLoader
from stoker.models.huggingface.scoring import RowScores
from stoker.runner.task import Workspace
from stoker.runtime import clock, console
from stoker.runtime.device import autocast, choose_precision, to_device, varying_shapes
from stoker.runtime.files import atomic_file
from stoker.runtime.weights import read_weights, write_weights
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.finetune.batches import Batches
from stoker.tasks.finetune.model import ChatModel
from stoker.tasks.finetune.recipe import rows_at_once
from stoker.tasks.finetune.scores import require_embeddings

# Of a time budget. Training on a pair takes about three times as long as scoring it, so the rest buys one epoch.
# Validation pairs are scored at least four times in a run.
BUDGET_SHARES = {"train": 0.2, "val": 0.02}


def dpo_loss(log_probs: Tensor, reference: Tensor, beta: float) -> dict[str, Tensor]:
    """The mean loss of some pairs, and by how much the chosen answers' rewards lead.

    Both tensors are (pairs, 2): the log-probabilities of the chosen and the rejected answer, under the model being
    trained and under the one that it started as.
    """
    chosen, rejected = (beta * (log_probs - reference)).unbind(1)
    margins = chosen - rejected
    return {"loss": -F.logsigmoid(margins).mean(), "reward_margin": margins.detach().mean()}


def pair_loss(beta: float, output: RowScores, reference: Tensor) -> dict[str, Tensor]:
    """DPO's loss, with the percentage of pairs whose chosen answer is the likelier."""
    log_probs = output.log_probs.sum(-1)
    is_preferred = log_probs[:, 0] > log_probs[:, 1]
    reference = to_device(reference, log_probs.device)
    return dpo_loss(log_probs, reference, beta) | {"preference_accuracy": 100 * is_preferred.float().mean()}


def with_reference(
    settings: FinetuneSettings, data: ChatData, workspace: Workspace
) -> tuple[FinetuneSettings, ChatData, dict[str, Tensor]]:
    """Each answer's log-probability under the model that the run names. Stored, it spares DPO a second model.

    Under a time budget, only as many pairs are scored and kept as there will be time to train on.
    """
    parts = {"train": data.train} | ({"val": data.val} if data.val else {})
    path = workspace.data / f"reference-{data.fingerprint}.safetensors"
    if path.exists():
        reference = read_weights(path)
    elif settings.dry_run:
        return settings, data, {}
    else:
        reference = _score_pairs(settings, parts, data.chat, workspace)
        with atomic_file(path) as temporary:
            write_weights(reference, temporary)

    counts = tuple(len(reference[name]) for name in parts)
    if counts == tuple(map(len, parts.values())):
        return replace(settings, kept_pairs=()), data, reference
    kept = {
        name: examples.select(np.sort(_order(examples)[: len(reference[name])])) for name, examples in parts.items()
    }
    note = f"The time budget has room for {counts[0]:,} of the {len(data.train):,} training pairs, picked at random."
    data = replace(data, train=kept["train"], val=kept.get("val"), notes=[*data.notes, note])
    return replace(settings, kept_pairs=counts), data, reference


@torch.no_grad()
@varying_shapes()
def _score_pairs(
    settings: FinetuneSettings, parts: dict[str, ChatDataset], chat: ChatFormat, workspace: Workspace
) -> dict[str, Tensor]:
    device = workspace.device
    model = ChatModel.choose(settings, device).load().to(device)
    require_embeddings(model, chat, *parts.values())
    seconds_left = None
    limits = {}
    if settings.time_budget and not settings.plan_changes:
        seconds_left = clock.seconds_in(settings.time_budget) - clock.elapsed()
    elif not (settings.fork and settings.is_passed("train_file")):
        limits = dict(zip(parts, settings.kept_pairs, strict=False))
    reference = {}
    progress = console.progress("Scoring the pairs before training", sum(map(len, parts.values())))
    with autocast(device, choose_precision(settings.precision, device)), progress as advance:
        for name, examples in parts.items():
            is_whole = seconds_left is None and name not in limits
            order = np.arange(len(examples)) if is_whole else _order(examples)[: limits.get(name)]
            start = clock.now()
            sums = []
            # On a GPU the picked batch is a whole update, which has not yet been split to fit.
            size = settings.batch_size if device.type == "cpu" else rows_at_once(examples, settings.batch_size, device)
            for inputs, _ in SeekableLoader(Batches(examples.select(order)), size):
                sums.append(model(**inputs).log_probs.sum(-1).cpu())
                advance(len(sums[-1]))
                if seconds_left is not None and clock.now() - start > BUDGET_SHARES[name] * seconds_left:
                    break
            scored = torch.cat(sums)
            reference[name] = scored[np.argsort(order[: len(scored)])]
    return reference


def _order(examples: ChatDataset) -> np.ndarray:
    """Files are often sorted, so their first pairs would be no fair sample."""
    return np.random.default_rng(0).permutation(len(examples))
