import json
import mmap
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from logs_on_disk import csv_rows, tensorboard_scalars

from stoker.compat import monitors as module
from stoker.compat.monitors import (
    MONITORS,
    BaseMonitor,
    DiskIOMonitor,
    EvalMonitor,
    LossMonitor,
    MemoryMonitor,
    NetworkIOMonitor,
    StepTimeMonitor,
    TGSMonitor,
    get_monitor,
    monitors_by_name,
)
from stoker.runtime.errors import InputError


@pytest.fixture
def config(tmp_path):
    block = {"enabled": True, "output_path": str(tmp_path)}
    return {"monitor_config": {"tag": "trial", "tensorboard": block, "csv_monitor": block, "wandb": {"enabled": False}}}


@pytest.fixture
def two_second_steps(monkeypatch):
    ticks = iter(range(0, 100, 2))
    monkeypatch.setattr(module, "settled_clock", lambda: next(ticks))


def measured(monitor, **fields):
    events = []
    monitor.monitor = SimpleNamespace(write_events=events.extend)
    with monitor as item:
        item.update(step=7, **fields)
    assert all(step == 7 for _, _, step in events)
    return {tag: value for tag, value, _ in events}


def test_all_nine_monitors_wrap_a_loop_of_ones_own_and_share_one_writer(config, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("a monitor slept"))
    monitors = [kind(config) for kind in MONITORS.values()]
    assert {id(monitor.monitor) for monitor in monitors} == {id(get_monitor(json.loads(json.dumps(config))))}
    assert not list(tmp_path.iterdir())
    for mode in ("train", "eval"):
        for monitor in monitors:
            with monitor as item:
                batch = {"input_ids": torch.ones(2, 3, dtype=torch.long)}
                item.update(step=1, mode=mode, batch=batch, loss=torch.tensor(0.5), lr=0.25, eval_result={"acc": 1.0})
    scalars = tensorboard_scalars(tmp_path / "trial")
    rates = [
        f"{kind} bytes/second"
        for kind in ("Network IO (Sent)", "Network IO (Recv)", "Disk IO (Read)", "Disk IO (Write)")
    ]
    plain = ["Step Time", "TGS", "Memory Allocated", "CPU Memory Used", "Training Loss", "Learning Rate", "Metric acc"]
    assert sorted(scalars) == sorted(plain + rates)
    assert all(len(points) == 1 for points in scalars.values())
    (row,) = csv_rows(tmp_path / "trial/monitors.csv")
    assert (row["Training Loss"], row["Learning Rate"], row["Metric acc"]) == ("0.5", "0.25", "1.0")


def test_step_time_is_the_time_inside_the_block(two_second_steps):
    assert measured(StepTimeMonitor()) == {"Step Time": 2}
    assert measured(StepTimeMonitor(), data_seconds=1) == {"Step Time": 3}


IDS = torch.tensor([[5, 6, 7, 8], [5, 6, 0, 0]])


@pytest.mark.parametrize(
    ("monitor", "batch", "tokens"),
    [
        (TGSMonitor(), {"input_ids": IDS, "attention_mask": IDS > 0}, 6),
        (TGSMonitor(), ({"input_ids": IDS, "attention_mask": IDS > 0}, IDS), 6),
        (TGSMonitor(), ([IDS, IDS], IDS), 8),
        (TGSMonitor(pad_token_id=0), (IDS, IDS), 6),
        (TGSMonitor(pp_size=2, tp_size=2), (IDS, IDS), 2),
        (TGSMonitor(SimpleNamespace(ds_config={}, tp_size=4)), (IDS, IDS), 2),
    ],
)
def test_tgs_counts_real_tokens_per_device(two_second_steps, monitor, batch, tokens):
    assert measured(monitor, batch=batch) == {"TGS": tokens / 2}


def test_traffic_is_the_counters_difference_with_nothing_subtracted(two_second_steps, monkeypatch):
    readings = iter([(0, 0), (100, 1000), (300, 1600)])

    def counters(pernic):
        sent, received = next(readings)
        return {"eth9": SimpleNamespace(bytes_sent=sent, bytes_recv=received)}

    monkeypatch.setattr(psutil, "net_io_counters", counters)
    assert list(measured(NetworkIOMonitor(interface="eth9")).values()) == [100, 300]


def test_memory_on_a_cpu_follows_what_is_allocated():
    before = measured(MemoryMonitor())["Memory Allocated"]
    with mmap.mmap(-1, 100_000_000) as held:  # Fresh pages: the allocator might hand back ones that it has kept.
        held[:: mmap.PAGESIZE] = b"x" * len(range(0, len(held), mmap.PAGESIZE))
        assert measured(MemoryMonitor())["Memory Allocated"] - before > len(held) / 2


def test_results_that_are_not_numbers_are_left_out():
    assert measured(EvalMonitor(), mode="eval", eval_result={"acc": 0.5, "sample": "text"}) == {"Metric acc": 0.5}


def test_a_failed_step_records_nothing_and_its_error_goes_on(config, tmp_path):
    with pytest.raises(ZeroDivisionError), LossMonitor(config) as item:
        item.update(step=1, loss=1.0)
        item["loss"] /= 0
    assert not list(tmp_path.iterdir())


def test_a_subclass_may_write_its_own_events(config, tmp_path):
    class Doubled(BaseMonitor):
        def __exit__(self, *error):
            self.monitor.write_events([("Doubled", 2 * self.item["loss"], self.item["step"])])

    with Doubled(config) as item:
        item.update(step=3, loss=2)
    assert tensorboard_scalars(tmp_path / "trial") == {"Doubled": [(3, 4)]}


def test_a_new_run_under_the_same_name_keeps_the_earlier_one(config, tmp_path):
    (tmp_path / "trial").mkdir()
    (tmp_path / "trial/monitors.csv").write_text("step,loss\n1,9\n")
    get_monitor(config).write_events([("loss", 1, 1)])
    assert csv_rows(tmp_path / "trial/monitors.csv") == [{"step": "1", "loss": "1"}]
    assert csv_rows(tmp_path / "trial/monitors.earlier-1.csv") == [{"step": "1", "loss": "9"}]


def test_a_config_may_be_bare_a_file_or_on_an_object(config, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"train_batch_size": 4, **config}))
    for form in (config["monitor_config"], tmp_path / "ds.json", SimpleNamespace(ds_config=config)):
        assert get_monitor(form) is get_monitor(config)


def test_only_rank_0_writes(config, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    get_monitor(config).write_events([("loss", 1, 1)])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: NetworkIOMonitor(interface="nowhere"), f"It has: .*{next(iter(psutil.net_io_counters(pernic=True)))}"),
        (lambda: DiskIOMonitor(disk="nowhere"), "no disk 'nowhere'. It has"),
        (lambda: monitors_by_name(["speed"]), "step-time, tgs"),
        (lambda: get_monitor({"monitor_config": {"tensorbord": {}}}), "It takes: .*tensorboard"),
        (lambda: get_monitor({"csv_monitor": {"enable": True}}), "It takes: enabled"),
        (lambda: TGSMonitor(tp_size=0), "1 or more"),
    ],
)
def test_a_wrong_name_lists_the_right_ones(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_monitors_are_found_by_any_spelling():
    found = monitors_by_name(["step_time", "StepTimeMonitor", "TGS", "network"])
    assert [type(monitor) for monitor in found] == [StepTimeMonitor, TGSMonitor, NetworkIOMonitor]
    assert len(monitors_by_name(["all"])) == 9
