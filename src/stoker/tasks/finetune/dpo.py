"""Direct preference optimisation (Rafailov and others, 2023)."""

from torch import Tensor
from torch.nn import functional as F


def dpo_loss(log_probs: Tensor, reference: Tensor, beta: float) -> dict[str, Tensor]:
    """The mean loss of some pairs, and by how much the chosen answers' rewards lead.

    Both tensors are (pairs, 2): the log-probabilities of the chosen and the rejected answer, under the model being
    trained and under the one that it started as.
    """
    chosen, rejected = (beta * (log_probs - reference)).unbind(1)
    margins = chosen - rejected
    return {"loss": -F.logsigmoid(margins).mean(), "reward_margin": margins.detach().mean()}
