"""Reading TensorBoard directories: native, corrupt and external."""

import json
from pathlib import Path

import pytest
from support.fake_runs import (
    make_code_versions,
    run_to_csv,
    write_events,
    write_run,
)
from support.sweeps import (
    extend_run,
    train_quickly,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from plots.readers.events import read_events
from plots.tags import EPISODE_RETURN_TAG


def test_read_events_keeps_every_point():
    write_events("long", {"x": [(step, step) for step in range(10_500)]})
    assert run_to_csv("curves", "long", "--tag", "x")["mean"].tolist() == list(range(10_500))


def test_read_events_accepts_truncated_file():
    (path,) = write_events("run", {"x": [(step, step) for step in range(5)]}).iterdir()
    data, counts = path.read_bytes(), []
    for size in range(len(data) + 1):
        path.write_bytes(data[:size])
        values = list(read_events(Path("run")).curves.get("x", []))
        assert values == list(range(len(values)))
        counts.append(len(values))
    assert counts == sorted(counts) and counts[-2:] == [4, 5]


@pytest.mark.parametrize("purge_step", [3, None])
def test_read_events_purges_replayed_steps(purge_step):
    write_events("run", {"x": [(step, 0) for step in range(1, 6)]})
    write_events("run", {"x": [(3, 1), (4, 1)]}, purge_step=purge_step)
    assert read_events(Path("run")).curves["x"].to_dict() == {1: 0, 2: 0, 3: 1, 4: 1}


def test_read_events_matches_tensorboard_on_resumed_run():
    directory = extend_run(train_quickly("--keep-checkpoint"), 400)
    reference = EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()
    expected = {
        tag: [(event.step, event.value) for event in reference.Scalars(tag)] for tag in reference.Tags()["scalars"]
    }
    assert {tag: list(curve.items()) for tag, curve in read_events(directory).curves.items()} == expected


def test_external_event_directories_are_grouped():
    for seed, rate in (1, 1), (2, 1), (3, 2):
        with SummaryWriter(f"external/CartPole-v1__dqn__{seed}__1700000000") as writer:
            writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n|seed|{seed}|\n|rate|{rate}|")
            writer.add_scalar(EPISODE_RETURN_TAG, seed, 10, new_style=seed == 2)
        write_events(
            f"external/q2_dqn_{seed}_LunarLander-v3_05-02-2022_10-00-0{seed}", {EPISODE_RETURN_TAG: [(10, seed)]}
        )
    assert run_to_csv("curves", "external")[["env", "name", "mean", "n"]].to_numpy().tolist() == [
        ["CartPole-v1", "dqn [--rate 1]", 1.5, 2],
        ["CartPole-v1", "dqn [--rate 2]", 3, 1],
        ["LunarLander-v3", "q2_dqn", 2, 3],
    ]


def test_newer_format_is_rejected():
    path = write_run("a", 1, [1], code=make_code_versions(aaa=0)) / "config.json"
    assert run_to_csv("curves", "runs")["mean"].tolist() == [1]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))
    with pytest.raises(SystemExit, match="format 4, which is newer"):
        run_to_csv("curves", "runs")
