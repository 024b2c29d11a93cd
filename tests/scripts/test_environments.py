"""Environments of the kinds that users bring."""

import importlib
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_same_run,
    evaluate,
    get_script_name,
    hook_actions,
    make_small_args,
    make_toy_args,
    read_json,
    read_scalars,
    resume,
    train_until_signal,
)

import ddpg_continuous
import dqn_lunar
import sac_continuous
import td3_continuous
import td7_continuous

VECTOR = pytest.mark.parametrize(
    "script", [dqn_lunar, ddpg_continuous, td3_continuous, td7_continuous, sac_continuous], ids=get_script_name
)
SHORT = dict(total_timesteps=100, eval_frequency=50)


@VECTOR
@pytest.mark.parametrize("env", ["SingleInstanceEnv", "SharedStateEnv"])
def test_dependent_instances_are_evaluated_only_at_the_end(script, env, capsys):
    directory = script.train(make_toy_args(script, env, {"length": 30}, **SHORT))
    scalars = read_scalars(directory)
    assert scalars["charts/episodic_return"] == [(30, 30), (60, 30), (90, 30)]
    assert scalars["eval/mean_return"] == [(100, 30)] and "only at the end" in capsys.readouterr().out
    assert evaluate(script, directory) == [30]
    with pytest.raises(gym.error.Error, match="requires --num-envs 1"):
        script.train(make_toy_args(script, env, num_envs=2))


@pytest.mark.parametrize("env", ["SingleInstanceEnv", "SharedStateEnv"])
def test_dependent_instances_train_and_resume_with_the_default_env_count(env, capsys):
    expected = dqn_lunar.train(make_toy_args(dqn_lunar, env, {"length": 30}, num_envs=1, buffer_size=120))
    args = make_toy_args(dqn_lunar, env, {"length": 30}, num_envs=dqn_lunar.Args().num_envs, buffer_size=120)
    assert args.num_envs > 1
    directory = resume(dqn_lunar, train_until_signal(dqn_lunar, args, 157 * args.num_envs))
    assert_same_run(directory, expected)
    assert "one instance" in capsys.readouterr().out
    assert read_json(directory)["args"]["num_envs"] == args.num_envs  # A sweep matches runs by these.


@VECTOR
def test_array_reward_equals_a_scalar_reward(script):
    assert_same_run(*(script.train(make_toy_args(script, env, **SHORT)) for env in ("ArrayRewardEnv", "CounterEnv")))


@pytest.mark.parametrize(
    "env_id",
    ["LunarLander-v3", "FrozenLake-v1", "Blackjack-v1", "gridworld:GridWorld-v0", "toy_envs:GlobalRandomEnv-v0"],
)
def test_ordinary_environments_have_independent_instances(env_id):
    assert dqn_lunar.find_instance_conflict(dqn_lunar.Args(env_id=env_id)) is None


@VECTOR
def test_byte_images_are_scaled_with_a_warning(script):
    with pytest.warns(UserWarning, match="no CNN"):
        envs = [script.make_env(make_toy_args(script, "PixelEnv", scale_images=flag)) for flag in (True, False)]
    assert [env.reset(seed=0)[0].max() for env in envs] == [1, 255]


def test_environment_state_survives_evaluations():
    returns = read_scalars(dqn_lunar.train(make_toy_args(dqn_lunar, "CurriculumEnv", eval_frequency=7)))[
        "charts/episodic_return"
    ]
    assert [value for _, value in returns] == [3] * 20 + [6] * 80


def test_endless_training_episode_is_not_truncated():
    steps = []
    endless = dict(
        total_timesteps=10_400, learning_starts=10_400, end_e=1, eval_frequency=10_200, checkpoint_frequency=0
    )
    with hook_actions(
        dqn_lunar, lambda n, env: steps.append(env.unwrapped.t) if n == 0 else setattr(env.unwrapped, "length", 1)
    ):
        dqn_lunar.train(make_toy_args(dqn_lunar, options={"length": -1}, **endless))
    assert steps == list(range(10_400))


@VECTOR
def test_nan_in_evaluation_raises_and_keeps_the_model(script):
    def inject_nan(n, env):
        env.unwrapped.reward = np.nan if n else 1.0

    with hook_actions(script, inject_nan), pytest.raises(gym.error.Error, match="the reward is nan"):
        script.train(make_toy_args(script, total_timesteps=100))
    (directory,) = Path("runs").iterdir()
    assert not (directory / "result.json").exists() and torch.load(directory / "model.pt")["step"] == 100
    assert evaluate(script, directory) == [3]


@VECTOR
@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CustomSpaceEnv", {}, "Wrap it"),
        ("WrongShapeEnv", {}, r"shape \(1,\), but observation_space has \(2,\)"),
        ("RequiredArgumentEnv", {"size": 3, "typo": 1}, "unexpected keyword argument 'typo'"),
    ],
)
def test_unsupported_environment_is_rejected(script, env, options, message):
    with pytest.raises(gym.error.Error, match=message):
        script.train(make_toy_args(script, env, options))
    assert not Path("runs").exists()


ENV_LAYOUTS = {
    "one module": {"mine.py": "{world}"},
    "package": {"mine/__init__.py": "from . import world", "mine/world.py": "{world}"},
    "entry point": {
        "mine.py": "import gymnasium\ngymnasium.register('Mine-v0', 'world:GridWorld', max_episode_steps=20)",
        "world.py": "{definition}",
    },
    "imported constant": {"mine.py": "from constants import BONUS\n{fixed_world}", "constants.py": "BONUS = {reward}"},
    "namespace package": {"mine/world.py": "{world}"},
}


@pytest.mark.parametrize("layout", ENV_LAYOUTS)
def test_environment_code_is_stored_and_determines_the_group(layout):
    source, groups = (ROOT / "gridworld.py").read_text().replace("GridWorld-v0", "Mine-v0"), []
    Path("unrelated.py").touch()
    module_name = "mine.world" if layout == "namespace package" else "mine"
    for reward in "0.7", "0.7", "0.85":
        world = source.replace("0.7", reward)
        parts = dict(world=world, fixed_world=source, definition=world.rpartition("gym.register")[0], reward=reward)
        files = {name: template.format_map(parts) for name, template in ENV_LAYOUTS[layout].items()}
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        importlib.invalidate_caches()
        try:
            directory = dqn_lunar.train(make_small_args(dqn_lunar, env_id=f"{module_name}:Mine-v0", total_timesteps=1))
        finally:
            gym.registry.pop("Mine-v0", None)
            for name in "mine", "mine.world", "world", "constants":
                sys.modules.pop(name, None)
            sys.path_importer_cache.clear()
        groups.append(read_json(directory)["group"])
        root = directory / "environment"
        assert {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.py")} == files
    assert groups[0] == groups[1] != groups[2]


def test_missing_box2d_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "Box2D", None)
    with pytest.raises(gym.error.Error, match="requires Box2D.*pip install"):
        dqn_lunar.train(make_small_args(dqn_lunar))


def test_only_the_version_of_an_id_is_replaced(monkeypatch):
    for env_id in "road-vehicle-v0", "road-village-v2":
        monkeypatch.setitem(gym.registry, env_id, gym.envs.registration.EnvSpec(env_id, "toy_envs:CounterEnv"))
    assert dqn_lunar.parse_env_id(dqn_lunar.Args(env_id="road-village-v1")) == ("", "road-village-v2")
    with pytest.raises(gym.error.Error, match="road-vehicel"):
        dqn_lunar.make_env(dqn_lunar.Args(env_id="road-vehicel-v0"))
