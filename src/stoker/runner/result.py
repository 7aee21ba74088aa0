"""What a training function returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from stoker.runtime.files import PathLike
from stoker.runtime.run_folder import RunFolder

CLOSING, TEST = "closing_evaluation", "test_evaluation"
"""The keys of summary.json for the scores of best/, loaded as a user would load it."""


@dataclass(frozen=True)
class RunResult:
    """Where a run's models are, and how they score.

    Attributes:
        path: The run folder.
        best: The model folder with the best validation score. It exists from the first evaluation on.
        final: The model folder with the last weights. It exists once the run has finished.
        scores: The scores of `best` on the validation data, as `stoker.evaluate` gives them, with their
            "intervals". Empty without such data.
        scores_before: The same before training. Empty for a model that was trained from scratch.
        test_scores: The scores of `best` on the data's test split, if it has one.
        finished: False after a dry run, or where `time_limit` stopped the run. The same call then continues it.

    Example:
        >>> result = stoker.finetune(rows, output_dir="runs/a")
        >>> result.scores_before["loss"], result.scores["loss"]
        >>> stoker.generate(result.best, ["Hello"])
    """

    path: Path
    best: Path
    final: Path
    scores: dict[str, Any]
    scores_before: dict[str, Any]
    test_scores: dict[str, Any]
    finished: bool

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """The result of the run in a folder, as far as it has come."""
        folder = RunFolder(Path(path).expanduser())
        summary = folder.summary()
        return cls(
            path=folder.path,
            best=folder.path / "best",
            final=folder.path / "final",
            scores=_without_step(summary.get(CLOSING) or summary.get("best_evaluation")),
            scores_before=_without_step(summary.get("first_evaluation")),
            test_scores=_without_step(summary.get(TEST)),
            finished=summary.get("status") == "finished",
        )


def _without_step(evaluation: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (evaluation or {}).items() if name != "step"}
