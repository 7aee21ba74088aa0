"""What a callback stored is found again, whatever happens to its class, and is never dropped in silence."""

import importlib
import pkgutil

import pytest
from small_fits import Crash, Scores, batches, small_trainer

import stoker
from stoker import Callback, EarlyStopping, Run, StokerWarning
from stoker.runtime.state_files import read_state

SCORES = (1, 2, 3, 4, 5, 6)
"""Only the first is a best, so a patience of 3 ends the run after epoch 4, unless that best is forgotten."""


class Impatient(EarlyStopping):
    def __init__(self):
        super().__init__("score", patience=3)


class Renamed(Impatient):
    state_key = "Impatient"


class RenamedWithoutKey(Impatient):
    pass


def fit(run, *callbacks, epochs=6):
    return small_trainer().fit(
        batches(), epochs=epochs, callbacks=[Scores(*SCORES), *callbacks], run_dir=run, verbose=0
    )


def fit_until(step, run, *callbacks):
    with pytest.raises(ZeroDivisionError):
        fit(run, *callbacks, Crash(step))


def stored_in(checkpoint):
    return read_state(checkpoint / "trainer.pt")["callbacks"]


def test_a_renamed_class_keeps_its_best_score(tmp_path):
    fit_until(9, tmp_path, Impatient())
    renamed = Renamed()
    assert fit(tmp_path, renamed).epoch == [1, 2, 3, 4]
    assert renamed.best == 1


def test_a_subclass_stores_under_its_own_name_and_not_its_parents_key(tmp_path):
    fit(tmp_path, Impatient(), EarlyStopping("score", patience=9), epochs=1)
    assert set(stored_in(tmp_path / "checkpoint-4")) == {"Impatient-1", "EarlyStopping-1", "History-1", "RunLog-1"}


def test_state_that_no_callback_claims_is_named_and_carried_along(tmp_path):
    fit_until(9, tmp_path, Impatient())
    stored = stored_in(tmp_path / "checkpoint-8")["Impatient-1"]
    with pytest.warns(StokerWarning, match="stored state of Impatient-1"):
        fit_until(13, tmp_path, RenamedWithoutKey())
    assert stored_in(tmp_path / "checkpoint-12")["Impatient-1"] == stored

    returned = Impatient()
    fit(tmp_path, returned)
    assert returned.best == 1


def test_a_fork_names_the_state_that_it_leaves_with_its_parent(tmp_path):
    fit(tmp_path / "parent", Impatient(), epochs=1)
    with pytest.warns(StokerWarning, match="Impatient-1, which stays in the parent"):
        fit(Run(tmp_path / "fork", fork=tmp_path / "parent"), epochs=2)
    assert "Impatient-1" not in stored_in(tmp_path / "fork/checkpoint-8")


def test_each_of_stokers_own_stateful_callbacks_spells_out_its_key():
    for module in pkgutil.walk_packages(stoker.__path__, "stoker."):
        if module.name.split(".")[1] in ("callbacks", "compat", "runner", "tasks"):
            importlib.import_module(module.name)
    kinds = [Callback]
    for kind in kinds:
        kinds += kind.__subclasses__()
    stateful = [kind for kind in kinds if kind.__module__.startswith("stoker.") and hasattr(kind, "state_dict")]
    assert [kind.__name__ for kind in stateful if "state_key" not in vars(kind)] == ["PatientCallback"]  # A base only.
