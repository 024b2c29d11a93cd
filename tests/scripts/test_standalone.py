"""Each script trains alone, and all have the same helpers."""

import inspect
import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import ROOT, SCRIPTS, SMALL_SETTINGS, read_scalars, start_process, to_argv

import dqn_atari
import dqn_lunar
import td7_continuous

DIVIDER = "# ======== The algorithm ends here."
DQN_TAGS = {"charts/epsilon", "losses/td_loss", "losses/q_values", "losses/td_error"}
DDPG_TAGS = {"losses/qf1_values", "losses/qf1_loss", "losses/actor_loss"}
TD3_TAGS = DDPG_TAGS | {"losses/qf2_values", "losses/qf2_loss", "losses/qf_loss"}
TD7_TAGS = TD3_TAGS | {"losses/encoder_loss", "losses/td_error"}
SAC_TAGS = TD3_TAGS | {"losses/alpha", "losses/entropy"}
TAGS = dict(zip(SCRIPTS, [DQN_TAGS, DQN_TAGS, DDPG_TAGS, TD3_TAGS, TD7_TAGS, SAC_TAGS], strict=True))


def read_shared_helpers(name):
    text = (ROOT / f"{name}.py").read_text()
    return text[text.index(DIVIDER) :]


@pytest.mark.parametrize("name", SCRIPTS[1:])
def test_shared_helpers_are_identical(name):
    assert read_shared_helpers(name) == read_shared_helpers("dqn_lunar"), (
        "see CONTRIBUTING.md for the command that copies it"
    )


def run_lone_copy(name, *argv):
    """Run a copy in the working directory, in a process that can import no other file of the project."""
    shutil.copy(ROOT / f"{name}.py", ".")
    hidden = [path.stem for path in ROOT.glob("*.py")] + ["offpolicy", "offpolicy_tools", "plots", "benchmark"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    code += f"runpy.run_path('{name}.py', run_name='__main__')"
    process = start_process("-c", code, *argv)
    return process.communicate()[0], process.returncode


def test_lone_copy_names_the_package_on_resume():
    printed, return_code = run_lone_copy("dqn_lunar", "--resume", "runs/any")
    assert return_code == 1 and printed.startswith("Error:") and "offpolicy_tools: pip install" in printed


def test_track_without_wandb_fails_before_creating_a_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(gym.error.Error, match="pip install wandb"):
        dqn_lunar.train(dqn_lunar.Args(track=True, compile=False))
    assert not Path("runs").exists()


def test_progress_line_keeps_its_total_after_the_last_vector_step(capsys):
    dqn_lunar.train(dqn_lunar.Args(total_timesteps=100, num_envs=8, eval_episodes=1, compile=False))
    assert "100% 104/104" in capsys.readouterr().out


def test_sum_tree_is_identical():
    assert len({inspect.getsource(script.SumTree) for script in (dqn_atari, dqn_lunar, td7_continuous)}) == 1


@pytest.mark.parametrize("name", SCRIPTS)
def test_lone_copy_trains_logs_and_saves(name):
    printed, return_code = run_lone_copy(name, *to_argv(SMALL_SETTINGS[name]), "--keep-checkpoint")
    assert return_code == 0, printed
    (directory,) = Path("runs").iterdir()
    assert {path.name for path in Path().iterdir()} == {"runs", f"{name}.py"}
    assert {path.name.split(".out")[0] for path in directory.glob("[!.]*")} == {
        *("events", "config.json", "script.py", "model.pt", "best_model.pt", "checkpoint.pt", "result.json")
    }
    charts = {f"charts/{tag}" for tag in ("episodic_return", "episodic_length", "mean_return_100")}
    assert set(read_scalars(directory)) == charts | TAGS[name] | {"eval/mean_return", "eval/std_return", "eval/q_bias"}
    assert (directory / "script.py").read_bytes() == (ROOT / f"{name}.py").read_bytes()
    assert json.loads((directory / "config.json").read_text())["args"]["total_timesteps"] == 300
    last_line, best_line = printed.splitlines()[-2:]
    assert last_line.endswith(str(directory / "model.pt")) and best_line.endswith(str(directory / "best_model.pt"))


def test_missing_compiler_falls_back_to_eager(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    process = start_process(ROOT / "dqn_lunar.py", *to_argv(SMALL_SETTINGS["dqn_lunar"] | {"compile": True}))
    printed = process.communicate()[0]
    assert (process.returncode, printed.count("runs eagerly"), "Traceback" in printed) == (0, 1, False), printed
    assert "C++ compiler" in printed
