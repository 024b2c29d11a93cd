"""Runs stored by a released version still open. Never rewrite tests/stored: a new format gets a directory of its own.

Each runs.tar.xz holds a stopped and a finished run of every script, and pins.json what that version measured on them.
"""

import json
import shutil
import tarfile
from pathlib import Path

import gymnasium as gym
import pandas as pd
import pytest
import torch
from helpers import (
    ROOT,
    evaluate,
    get_script_name,
    hash_files,
    load_saved_state,
    read_json,
    read_scalars,
    resume,
    train_until_signal,
)
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_leaves_with_path

import ddpg_continuous
import dqn_atari
import dqn_lunar
import sac_continuous
import td3_continuous
import td7_continuous
from plots.__main__ import main as plots

STORED = ROOT / "tests" / "stored"
FORMAT_1 = [dqn_lunar, dqn_atari, ddpg_continuous, td3_continuous]
EARLIER = [(script, version) for script in FORMAT_1 for version in (1, 2)] + [(td7_continuous, 2)]
CURRENT = [(script, 3) for script in [*FORMAT_1, td7_continuous, sac_continuous]]


def extract_run(script, kind, version=1):
    name = get_script_name(script)
    directory = STORED / f"format{version}" / (name if (name, version) == ("td7_continuous", 2) else "")
    with tarfile.open(directory / "runs.tar.xz") as archive:
        archive.extractall(members=[x for x in archive if x.name.startswith(name)], filter="data")
    return Path(name, kind), json.loads((directory / "pins.json").read_text())[name]


def approximate(expected):
    """Another machine rounds differently, and a fall or a landing magnifies that."""
    return pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(("script", "version"), EARLIER + CURRENT)
def test_finished_run_is_evaluated_loaded_and_plotted(script, version):
    directory, expected = extract_run(script, "finished", version)
    for path in directory.glob("evaluation-*"):
        path.unlink()
    assert evaluate(script, directory, "--eval-episodes", 2) == approximate(expected["returns"])
    saved = read_json(directory, "evaluation-*.json")
    assert (saved["q_bias"], saved["steps"]) == (approximate(expected["q_bias"]), 300)

    args = script.parse_args(["--evaluate", str(directory)])
    env = script.make_env(args) if script is dqn_atari else gym.make(args.env_id)
    assert script.load_policy(directory)(env.reset(seed=5)[0]) == pytest.approx(expected["action_at_seed_5"], abs=1e-5)

    plots(["curves", str(directory), "--tag", "eval/mean_return", "--out", "out.csv"])
    last = pd.read_csv("out.csv").iloc[-1]
    assert [last.step, last["mean"]] == pytest.approx(expected["last_points"]["eval/mean_return"])


def get_table(buffer, name):
    """Return a replay table of any format."""
    table = buffer[name]
    return table[0]["ndarray"] if isinstance(table, list) else table.get("filled rows", table.get("rows"))


@pytest.mark.parametrize(("script", "version"), EARLIER)
def test_stopped_run_is_migrated_completely_and_resumes(script, version, capsys):
    directory, _ = extract_run(script, "stopped", version)
    old, old_hashes, old_scalars = load_saved_state(directory), hash_files(directory), read_scalars(directory)
    new = load_saved_state(resume(script, directory, "--total-timesteps", 157, "--keep-checkpoint"))
    assert set(old_hashes.values()) <= set(hash_files(directory).values())  # The originals are kept.
    assert read_json(directory)["format"] == 3

    for name, part in old["agent"].items():
        if name.endswith("optimizer"):
            step_count = part["steps"][0] if version == 1 else part["steps"]
            actual = [new["agent"][name][key] for key in ("exp_avgs", "exp_avg_sqs", "lr", "step_count")]
            assert_close(actual, [part["means"], part["squares"], part["lr"], step_count], rtol=0, atol=0)
        elif name == "rng":
            assert new["agent"][name] == part
        elif name in new["agent"]:
            assert_close(tree_leaves(new["agent"][name]), tree_leaves(part), rtol=0, atol=0)
        else:
            assert name in ("fast_predict", "needs_background")
    old_buffer, new_buffer = old["buffer"], new["buffer"]
    assert new_buffer["insert_count"] == old_buffer["added"]
    if script is dqn_atari:
        assert torch.equal(get_table(new_buffer, "frames"), get_table(old_buffer, "frames"))
        assert torch.equal(get_table(new_buffer, "history_length"), get_table(old_buffer, "behind"))
        transitions = torch.column_stack([get_table(old_buffer, "outcome"), get_table(old_buffer, "ahead")])
        assert torch.equal(get_table(new_buffer, "transitions"), transitions)
    else:
        assert torch.equal(get_table(new_buffer, "rows"), get_table(old_buffer, "rows"))
    if "priority" in old_buffer:
        priorities = get_table(old_buffer, "priority")
        assert torch.equal(new_buffer["priorities"]["values"].flatten()[: len(priorities)], priorities)

    scalars = read_scalars(resume(script, directory, "--total-timesteps", 300))
    assert all(scalars[tag][: len(points)] == points for tag, points in old_scalars.items())
    assert scalars["eval/mean_return"][-1][0] == 300 and "from step 157" in capsys.readouterr().out


def test_atari_run_of_format_1_keeps_its_settings():
    args = dqn_atari.parse_args(["--resume", str(extract_run(dqn_atari, "stopped")[0])])
    assert (args.network, args.reward_shape, args.life_loss, args.huber) == ("nature", "clip", False, False)
    assert (args.learning_rate, args.learning_rate_decay, args.gamma, args.num_envs) == (1e-4, 0, 0.99, 1)


def test_breakout_game_of_format_2_replays_exactly(capsys):
    """Format 2 pressed FIRE in extra steps. The stored run is stopped in its second game, after a lost life."""
    with tarfile.open(STORED / "format2" / "breakout" / "runs.tar.xz") as archive:
        archive.extractall(filter="data")
    train_until_signal(dqn_atari, dqn_atari.parse_args(["--resume", "stopped"]), 380)
    assert read_json(resume(dqn_atari, "stopped"), "result.json")["steps"] == 400
    assert "new episodes" not in capsys.readouterr().out


@pytest.mark.parametrize("version", [1, 2])
def test_run_without_screen_size_keeps_84_pixels(version):
    args = dqn_atari.parse_args(["--resume", str(extract_run(dqn_atari, "stopped", version)[0])])
    assert dqn_atari.make_env(args).observation_space.shape == (4, 84, 84)


def test_corrupt_checkpoint_is_not_migrated():
    directory, _ = extract_run(dqn_lunar, "stopped")
    (directory / "checkpoint.pt").write_bytes((directory / "checkpoint.pt").read_bytes()[:5000])
    hashes = hash_files(directory)
    with pytest.raises(gym.error.Error, match="is corrupt"):
        resume(dqn_lunar, directory)
    assert hash_files(directory) == hashes


def test_finished_run_of_format_1_is_extended():
    directory = Path(shutil.copytree(STORED / "format1" / "dqn_lunar", "run"))
    train_until_signal(dqn_lunar, dqn_lunar.parse_args(["--resume", "run", "--total-timesteps", "400"]), 350)
    evaluate(dqn_lunar, directory)
    assert read_json(directory, "evaluation-*.json")["steps"] is None  # That model does not know its step.
    assert read_json(resume(dqn_lunar, directory), "result.json")["steps"] == 400


def test_stopped_run_of_format_3_loads_completely_and_resumes(script):
    directory, _ = extract_run(script, "stopped", 3)
    old = load_saved_state(directory)
    new = load_saved_state(resume(script, directory, "--total-timesteps", 158, "--keep-checkpoint"))
    assert new["logger_state"]["evaluated_step"] == 158  # The checkpoint was written again.
    for part in "agent", "buffer":
        actual, expected = (dict(tree_leaves_with_path(state[part])) for state in (new, old))
        assert all(torch.equal(actual[k], x) if torch.is_tensor(x) else actual[k] == x for k, x in expected.items())
    assert read_json(resume(script, directory, "--total-timesteps", 300), "result.json")["steps"] == 300
