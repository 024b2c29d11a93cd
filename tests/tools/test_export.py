"""An exported policy gives load_policy's actions, in a process that cannot import the project."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.vector.utils import batch_space
from helpers import ROOT, import_patched_script, insert_code, make_small_args, make_toy_args, start_process

import dqn_lunar
import td3_continuous
from offpolicy_tools.__main__ import main

HIDDEN_MODULES = [path.stem for path in ROOT.glob("*.py")] + ["offpolicy_tools", "gymnasium"]
CONSUMER = f"""
import sys
sys.modules.update(dict.fromkeys({HIDDEN_MODULES}))
import numpy as np, onnxruntime, torch
obs = np.load("obs.npy")
session, module = onnxruntime.InferenceSession("policy.onnx"), torch.export.load("policy.pt2").module()
for size in 1, len(obs):
    onnx_actions = session.run(None, {{"obs": obs[:size]}})[0]
    np.save(f"actions{{size}}.npy", [onnx_actions, module(torch.from_numpy(obs[:size])).detach().numpy()])
"""


def run_onnx(inputs):
    return onnxruntime.InferenceSession("policy.onnx").run(None, inputs)[0]


def test_export_matches_load_policy(script):
    directory = script.train(make_small_args(script, total_timesteps=100))
    policy = script.load_policy(directory)
    obs = batch_space(policy.observation_space, 40)
    obs.seed(0)
    np.save("obs.npy", obs := obs.sample())
    for name in "policy.onnx", "policy.pt2":
        main(["export", str(directory), "--out", name])
    process = start_process("-c", CONSUMER)
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    assert len(np.unique(policy(obs))) > 1
    for size in 1, 40:
        assert np.load(f"actions{size}.npy") == pytest.approx(np.stack([policy(obs[:size])] * 2), abs=1e-5)
    assert not [name for name in torch.export.load("policy.pt2").state_dict if "target" in name or "critic" in name]


def test_export_includes_normalization_and_action_scaling():
    edit = insert_code("make_env", "env = gym.wrappers.NormalizeObservation(env)")
    script = import_patched_script("td3_continuous", edit)
    directory = script.train(make_toy_args(script, "LargeOffsetEnv", {"actions": "asymmetric"}))
    main(["export", str(directory), "--out", "policy.onnx"])
    obs = np.float32([[1000], [1001.5], [1004]])
    assert run_onnx({"obs": obs}) == pytest.approx(script.load_policy(directory)(obs), abs=1e-3)


@pytest.mark.parametrize(("script", "actions"), [(dqn_lunar, "offset"), (td3_continuous, "box")])
def test_export_of_a_copied_model_with_dict_observations(script, actions):
    directory = script.train(make_toy_args(script, "DictEnv", {"actions": actions}))
    shutil.copy(directory / "best_model.pt", "agent.pt")
    shutil.rmtree("runs")
    main(["export", "agent.pt", "--out", "policy.onnx"])
    policy = script.load_policy("agent.pt")
    space = batch_space(policy.observation_space, 30)
    space.seed(0)
    obs = space.sample()
    assert run_onnx({f"obs_{key}": value for key, value in obs.items()}) == pytest.approx(policy(obs), abs=1e-5)


def test_export_of_format_1():
    directory = shutil.copytree(ROOT / "tests/stored/format1/td3_continuous", "run")
    main(["export", directory, "--out", "policy.onnx"])
    policy = td3_continuous.load_policy(directory)
    obs = np.ones((1, *policy.observation_space.shape), policy.observation_space.dtype)
    assert run_onnx({"obs": obs}) == pytest.approx(policy(obs), abs=1e-5)


@pytest.mark.parametrize(
    "wrapper", ["TransformObservation(env, np.sin, None)", "TransformAction(env, lambda action: -action, None)"]
)
def test_export_rejects_a_transformation_that_it_would_omit(wrapper):
    script = import_patched_script("td3_continuous", insert_code("make_env", f"env = gym.wrappers.{wrapper}"))
    directory = script.train(make_toy_args(script, total_timesteps=1))
    with pytest.raises(SystemExit, match="cannot reproduce"):
        main(["export", str(directory), "--out", "policy.onnx"])
    assert not Path("policy.onnx").exists()


def test_export_rejects_an_unknown_file_type():
    directory = dqn_lunar.train(make_toy_args(dqn_lunar, total_timesteps=1))
    with pytest.raises(SystemExit, match="must end in .onnx or .pt2"):
        main(["export", str(directory), "--out", "policy.pkl"])
