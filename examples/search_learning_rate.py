"""Search fine-tuning's learning rate with Optuna, which stops the trials that fall behind.

python examples/search_learning_rate.py support.csv --trials 8

Each trial is a run of its own, so `stoker report runs/search/*` draws them together. It needs `pip install optuna`.
"""

import argparse

import optuna

import stoker


class StopIfBehind(stoker.Callback):
    def __init__(self, trial):
        self.trial = trial
        self.is_pruned = False

    def on_evaluation_end(self, step, logs):
        self.trial.report(logs["val_loss"], step)
        if self.trial.should_prune():
            self.is_pruned = self.trainer.stop_training = True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--model", help="A small instruct model if unset.")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--max-steps", type=int, default=40)
    options = parser.parse_args()

    def validation_loss(trial):
        pruning = StopIfBehind(trial)
        result = stoker.finetune(
            options.data,
            output_dir=f"runs/search/{trial.number}",
            model=options.model,
            learning_rate=trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
            max_steps=options.max_steps,
            eval_steps=max(options.max_steps // 4, 1),
            max_scored=0,  # The loss decides, so no answers are generated.
            callbacks=[pruning],
        )
        if pruning.is_pruned:
            raise optuna.TrialPruned
        trial.set_user_attr("model", str(result.best))
        return result.scores["loss"]

    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=4)
    study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
    study.optimize(validation_loss, n_trials=options.trials)
    best = study.best_trial
    print(
        f"Best: learning rate {best.params['learning_rate']:.2g}, loss {best.value:.4f}, in {best.user_attrs['model']}"
    )


if __name__ == "__main__":
    main()
