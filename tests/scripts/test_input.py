"""Invalid input is rejected before a run directory exists; unusual input works."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    SMALL_SETTINGS,
    get_script_name,
    make_small_args,
    make_toy_args,
    read_json,
    start_process,
    to_argv,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ddpg_continuous
import dqn_atari
import dqn_lunar
import td3_continuous


def make_counter_argv(actions):
    return ["--env-id", "toy_envs:CounterEnv-v0", "--env-kwargs", json.dumps({"actions": actions})]


@pytest.mark.parametrize(
    ("script", "argv", "message"),
    [
        (dqn_lunar, ["--env-id", "LunarLandr-v3"], "Did you mean: `LunarLander`"),
        (dqn_lunar, ["--env-id", "CartPole-v9"], "provides versioned environments"),
        (dqn_lunar, ["--env-id", ""], "Malformed environment ID"),
        (dqn_lunar, ["--env-id", "nowhere:Env-v0"], "No module named 'nowhere'"),
        (dqn_atari, ["--env-id", "Breakout-v5"], "provides versioned environments"),
        (dqn_lunar, ["--env-id", "HalfCheetah-v5"], "use td3_continuous.py"),
        (dqn_atari, ["--env-id", "CartPole-v1"], "use dqn_lunar.py"),
        (td3_continuous, ["--env-id", "LunarLander-v3"], "use dqn_lunar.py"),
        (ddpg_continuous, make_counter_argv("unbounded"), "not a bounded float Box"),
        (dqn_lunar, make_counter_argv("multi"), "Wrap it"),
        (dqn_lunar, ["--env-kwargs", "{'gravity': -5}"], "double quotes"),
        (dqn_lunar, ["--env-kwargs", "[1]"], "dictionary"),
        (dqn_lunar, ["--env-kwargs", '{"gravty": -5}'], "unexpected keyword argument 'gravty'"),
        (dqn_lunar, ["--env-kwargs", '{"gravity": 5}'], "must be between -12 and 0"),
        (td3_continuous, ["--env-kwargs", '{"nope": 5}'], "unexpected keyword argument 'nope'"),
        (dqn_atari, ["--env-kwargs", '{"frameskip": 4}'], "--frame-skip"),
        (dqn_lunar, ["--gamma", "1.5"], "gamma Input should be less than or equal to 1"),
        (dqn_lunar, ["--end-e", "2"], "end_e Input should be less than or equal to 1"),
        (dqn_lunar, ["--batch-size", "0"], "batch_size Input should be greater than 0"),
        (dqn_lunar, ["--batch-size", "1.5"], "a valid integer"),
        (dqn_lunar, ["--batch-size", "1e12"], "65536"),
        (dqn_lunar, ["--hidden-sizes"], "at least 1"),
        (dqn_lunar, ["--hidden-sizes", "64", "0"], "greater than 0"),
        (dqn_lunar, ["--gamam", "1"], "--gamam"),
        (dqn_atari, ["--buffer-size", "1e9", "--num-envs", "1"], "Reduce --buffer-size"),
        (td3_continuous, ["--buffer-size", "1e12"], "Reduce --buffer-size"),
        (dqn_lunar, ["--runs-dir", str(ROOT / "dqn_lunar.py" / "runs")], "Not a directory"),
        (dqn_lunar, ["--exp-name", "x" * 300, "--runs-dir", "."], "name too long"),
        (dqn_lunar, ["--resume", "nowhere"], "nowhere/config.json"),
        (dqn_lunar, ["--resume", ""], "config.json"),
        (dqn_lunar, ["--evaluate", "a", "--resume", "b"], "not both"),
        (dqn_lunar, ["--init-from", "a", "--resume", "b"], "starts a new run"),
        (dqn_lunar, [*make_counter_argv("discrete"), "--capture-video"], "render_mode"),
    ],
    ids=lambda x: " ".join(x)[:40] if isinstance(x, list) else "",
)
def test_invalid_input_is_rejected_with_its_cause(script, argv, message, capsys):
    with pytest.raises(Exception) as error:  # An ordinary one: SystemExit would end a tuner's study.
        script.train(script.parse_args(argv))
    assert message in " ".join(f"{error.value} {capsys.readouterr().err}".replace("│", " ").split())
    assert not list(Path().iterdir())


def test_main_prints_an_error_as_one_line():
    process = start_process(ROOT / "dqn_lunar.py", "--env-id", "LunarLandr-v3", "--no-compile")
    (line,) = process.communicate()[0].splitlines()
    assert process.returncode == 1 and line.startswith("Error: ")


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_args_reject_negative_and_non_finite_numbers(script, value):
    numbers = [field.name for field in dataclasses.fields(script.Args) if type(field.default) in (int, float)]
    assert len(numbers) > 12
    for name in numbers:
        with pytest.raises(ValueError, match=name):
            script.Args(**{name: value})


def test_train_validates_assigned_and_unknown_fields():
    args = make_small_args(dqn_lunar)
    args.gamma = 2
    with pytest.raises(ValueError, match="gamma"):
        dqn_lunar.train(args)
    with pytest.raises(ValueError, match="gama"):
        dqn_lunar.Args(gama=0.5)


@pytest.mark.parametrize(
    ("script", "argv"),
    [
        (dqn_lunar, ["--runs-dir", "dangling"]),
        (dqn_lunar, ["--env-id", "nowhere:Env-v0"]),
        (dqn_lunar, ["--resume", "nowhere"]),
        (dqn_lunar, ["--init-from", "nowhere"]),
        (dqn_lunar, ["--evaluate", "nowhere/model.pt"]),
        (dqn_atari, ["--env-kwargs", '{"frameskip": 4}']),
    ],
)
def test_main_exits_with_the_cause(script, argv, monkeypatch):
    Path("dangling").symlink_to("missing")
    monkeypatch.setattr("sys.argv", ["script.py", *argv])
    with pytest.raises(SystemExit, match="^Error: .*(--runs-dir dangling|nowhere|--frame-skip).*$"):
        script.main()


def test_parse_args_reads_wandb_agent_syntax():
    argv = "--double_q=True", "--layer_norm=False", "--hidden_sizes=[64, 32]", "--exp_name=True", "--n_step=3"
    expected = dict(double_q=True, layer_norm=False, hidden_sizes=(64, 32), exp_name="True", n_step=3)
    assert dqn_lunar.parse_args(list(argv)) == dqn_lunar.Args(**expected)
    assert dqn_lunar.parse_args(["--dueling=False", "--hidden_sizes=[8]"]) == dqn_lunar.Args(hidden_sizes=(8,))
    assert td3_continuous.parse_args(["--actor_learning_rate=None"]) == td3_continuous.Args()


def test_import_error_inside_an_environment_propagates(monkeypatch, tmp_path):
    Path("my_env.py").write_text("import a_package_that_is_missing")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_missing"):
        dqn_lunar.train(make_small_args(dqn_lunar, env_id="my_env:Mine-v0"))


@pytest.mark.parametrize("text", ["{'a': False, 'b': None}", '{"a": false, "b": null}'])
def test_env_kwargs_may_be_json_or_a_python_literal(text):
    assert dqn_lunar.parse_args([f"--env_kwargs={text}"]).env_kwargs == {"a": False, "b": None}


@pytest.mark.parametrize("text", ["1000000", "1_000_000", "1e6", "1E6", "0.1e7", " 1000000 "])
def test_parse_args_reads_count_notations(script, text):
    args = script.parse_args(["--total-timesteps", text, "--buffer_size", text])
    assert (args.total_timesteps, args.buffer_size, type(args.buffer_size)) == (10**6, 10**6, int)


@pytest.mark.parametrize(
    "typed",
    [
        dict(total_timesteps=1e2, gamma=0.5, hidden_sizes=[8], dueling=False, env_kwargs={"gravity": -5.0}),
        dict(total_timesteps=np.int64(100), gamma=np.float32(0.5), hidden_sizes=np.array([8]), dueling=np.False_)
        | dict(env_kwargs={"gravity": np.float64(-5)}, seed=np.int32(1)),
    ],
    ids=["python", "numpy"],
)
def test_args_accept_python_and_numpy_types(typed):
    config = read_json(dqn_lunar.train(make_small_args(dqn_lunar, runs_dir=Path("mine"), **typed)))
    expected = dict(total_timesteps=100, gamma=0.5, hidden_sizes=[8], dueling=False, env_kwargs={"gravity": -5}, seed=1)
    assert json.dumps({name: config["args"][name] for name in expected}) == json.dumps(expected).replace("-5", "-5.0")


@pytest.mark.parametrize(("steps", "is_printed"), [(41, True), (42, False)])
def test_run_without_updates_prints_a_notice(steps, is_printed, capsys):
    dqn_lunar.train(make_toy_args(dqn_lunar, total_timesteps=steps))
    assert ("before its first update" in capsys.readouterr().out) == is_printed


def test_run_of_one_step_finishes(script):
    directory = script.train(make_small_args(script, total_timesteps=1, learning_starts=0, buffer_size=1))
    result = json.loads((directory / "result.json").read_text())
    assert (result["steps"], result["final_mean_return_100"]) == (1, None)


@pytest.mark.parametrize(
    ("script", "typed", "current"),
    [
        (dqn_lunar, "LunarLander-v2", "LunarLander-v3"),
        (dqn_lunar, "CartPole", "CartPole-v1"),
        (td3_continuous, "InvertedPendulum-v2", "InvertedPendulum-v5"),
        (ddpg_continuous, "HalfCheetah-v2", "HalfCheetah-v5"),
    ],
)
def test_retired_id_runs_the_latest_version(script, typed, current, capsys):
    config = json.loads(
        (script.train(make_small_args(script, env_id=typed, total_timesteps=1)) / "config.json").read_text()
    )
    assert (config["args"]["env_id"], config["env_id"]) == (typed, current)
    assert capsys.readouterr().out.count(f"running {current}") == 1
    assert [path.name for path in Path().iterdir()] == ["runs"]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["..", "/", "\\", " ", "é", "$HOME", "%d", ":", "*", "\n", "x"]), max_size=6))
def test_exp_name_cannot_leave_runs_dir(pieces):
    name, runs = "".join(pieces), "my runs é $x 100%"
    directory = dqn_lunar.train(make_toy_args(dqn_lunar, exp_name=name, runs_dir=runs, total_timesteps=1))
    assert directory.resolve().parent == Path(runs).resolve() and not set(directory.name) & set('<>:"/\\|?*\n')
    assert json.loads((directory / "config.json").read_text())["args"]["exp_name"] == name


def test_concurrent_identical_runs_finish():
    argv = to_argv(SMALL_SETTINGS[get_script_name(dqn_lunar)] | {"total_timesteps": 50})
    processes = [start_process(ROOT / "dqn_lunar.py", *argv) for _ in range(2)]
    assert [process.communicate() and process.returncode for process in processes] == [0] * 2
    assert len(list(Path("runs").glob("*/result.json"))) == 2
