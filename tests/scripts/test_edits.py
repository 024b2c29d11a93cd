"""Ordinary edits of a script give right numbers, with no further work below its divider."""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    assert_same_run,
    compile_updates,
    evaluate,
    get_networks,
    get_script_name,
    import_patched_script,
    insert_code,
    load_saved_state,
    make_agent_and_buffer,
    make_small_args,
    make_toy_args,
    read_scalars,
    resume,
    train_until_signal,
)
from torch.testing import assert_close

import dqn_atari
import dqn_lunar


def assert_resumes_exactly(script, args, step=151):
    uninterrupted = script.train(args)
    assert_same_run(uninterrupted, resume(script, train_until_signal(script, args, step)))
    return uninterrupted


def test_added_network_loss_and_schedule_are_compiled_logged_and_resumed():
    script = import_patched_script(
        "dqn_lunar",
        insert_code("__init__", "self.probe = nn.Linear(8, 1)"),
        ("Adam(self.q_network,", "Adam(nn.ModuleList([self.q_network, self.probe]),"),
        ("weight: Tensor\n", "weight: Tensor, beta: Tensor\n"),
        ("minimize(loss)", "minimize(loss + beta * F.mse_loss(self.probe(obs), reward))"),
        ('{"losses/td_loss"', '{"mine/beta": beta, "losses/td_loss"'),
        ("*buffer.sample())", "*buffer.sample(), step / 100)"),
        insert_code("loop", 'agent.optimizer.lr.fill_(1 / (step + 1))\nrun.report({"mine/step": step + 1})'),
    )
    logged = read_scalars(assert_resumes_exactly(script, make_small_args(script, compile=True)))
    assert (logged["mine/beta"], logged["mine/step"][-1]) == ([(100, 1), (200, 2), (300, 3)], (300, 300))


@pytest.mark.parametrize(
    ("state", "draw"),
    [
        ("torch.Generator().manual_seed(0)", "torch.rand((), generator=agent.mine).item()"),
        ("np.random.RandomState(0)", "agent.mine.randn()"),
        ("random.Random(0)", "agent.mine.gauss()"),
        ("np.random.Generator(np.random.MT19937(0))", "agent.mine.random()"),
        ("None", "random.random() + np.random.rand() + torch.rand(()).item()"),
        ("import_module('collections').deque([0.5], 3)", "agent.mine.append(np.float32(step)) or agent.mine[0]"),
        ("{(0, 1): np.zeros(2)}", "np.add(agent.mine[0, 1], 1, out=agent.mine[0, 1]).sum()"),
    ],
)
def test_agent_attributes_are_saved(state, draw):
    script = import_patched_script(
        "dqn_lunar",
        insert_code("__init__", f"self.mine = {state}"),
        insert_code("loop", f'run.report({{"mine": {draw}}})'),
    )
    assert len({value for _, value in read_scalars(assert_resumes_exactly(script, make_toy_args(script)))["mine"]}) == 3


@pytest.mark.parametrize("state", ["iter([1])", "{np.int64(1): 0}", "np.array(['a'])", "[Path()]"])
def test_unsupported_attribute_is_rejected_before_training(state):
    script = import_patched_script("dqn_lunar", insert_code("__init__", f"self.mine = {state}"))
    with pytest.raises(gym.error.Error, match="cannot save .*agent.mine"):
        script.train(make_toy_args(script, options={"bad_step": 1, "bad": "exception"}))


@pytest.mark.parametrize("value", ["0.5", "[1]", "np.zeros(1)"])
def test_state_that_cannot_be_restored_in_place_is_named(value):
    script = import_patched_script("dqn_lunar", ('"buffer": buffer}', f'"buffer": buffer, "mine": {value}}}'))
    with pytest.raises(gym.error.Error, match="'mine'.*cannot be restored in place"):
        resume(script, train_until_signal(script, make_toy_args(script), 10))


def test_args_modified_in_the_loop_are_resumed():
    script = import_patched_script("td3_continuous", insert_code("loop", "args.exploration_noise *= 0.99"))
    directory = train_until_signal(script, make_small_args(script), 100)
    train_until_signal(script, script.parse_args(["--resume", str(directory)]), 200)
    assert_same_run(resume(script, directory), script.train(make_small_args(script)))
    assert script.parse_args(["--evaluate", str(directory)]).exploration_noise == script.Args().exploration_noise


def test_reward_wrapper_does_not_change_the_atari_score():
    script = import_patched_script(
        "dqn_atari",
        ("    return RecordRawReturn(", "    env = gym.wrappers.ClipReward(env, -1, 1)\n    return RecordRawReturn("),
    )
    short = dict(total_timesteps=200, learning_starts=200, end_e=1, env_kwargs={"max_num_frames_per_episode": 700})
    expected, actual = (
        read_scalars(one.train(make_small_args(one, **short)))["charts/episodic_return"] for one in (script, dqn_atari)
    )
    assert expected == actual and actual[0][1] >= 10


def test_replaced_agent_is_trained_and_saved():
    script = import_patched_script(
        "dqn_lunar", insert_code("loop", "if step == 100:\n    agent = Agent(args, *spaces, device)")
    )
    directory = assert_resumes_exactly(script, make_small_args(script, keep_checkpoint=True))
    agent = load_saved_state(directory)["agent"]
    assert agent["optimizer"]["step_count"] == 100
    assert_close(load_saved_state(directory, "model.pt")["q_network"], agent["q_network"], rtol=0, atol=0)


def test_torch_optimizer_scheduler_and_print_work_with_compile(capsys):
    script = import_patched_script(
        "dqn_lunar",
        (
            "Adam(self.q_network, args.learning_rate, args.max_grad_norm)",
            "torch.optim.AdamW(self.q_network.parameters())",
        ),
        (
            "self.optimizer.minimize(loss)",
            "self.optimizer.zero_grad()\n        loss.backward()\n        self.optimizer.step()\n"
            "        print('in update')",
        ),
        insert_code("train", "scheduler = torch.optim.lr_scheduler.StepLR(agent.optimizer, 260, 0.5)"),
        ('"buffer": buffer}', '"buffer": buffer, "scheduler": scheduler}'),
        insert_code("loop", 'scheduler.step()\nrun.report({"mine/rate": 1000 * scheduler.get_last_lr()[0]})'),
    )
    assert read_scalars(assert_resumes_exactly(script, make_small_args(script)))["mine/rate"] == [
        (100, 1),
        (200, 1),
        (300, 0.5),
    ]
    capsys.readouterr()
    eager, compiled = (
        script.train(make_small_args(script, total_timesteps=50, compile=flag)) for flag in (False, True)
    )
    assert_close(
        *(load_saved_state(directory, "model.pt")["q_network"] for directory in (eager, compiled)), rtol=0, atol=1e-4
    )
    assert capsys.readouterr().out.count("in update") == 10


def test_compiled_equals_eager_after_changes_in_mid_run():
    script = import_patched_script(
        "dqn_lunar", ("target = reward + ", "target = self.bonus.sum().float() + self.number + reward + ")
    )
    args = make_small_args(script, compile=True)
    agent, buffer = make_agent_and_buffer(script, args)
    agent.bonus, agent.number = torch.ones(2), 0.0
    batch, losses = buffer.sample(), []
    (update,) = compile_updates(script, args, agent, batch)
    for change in (
        lambda: None,
        lambda: agent.q_network.body.__setitem__(2, torch.nn.Tanh()),
        lambda: agent.q_network.head.register_forward_hook(lambda _layer, _inputs, q: 5 * q),
        lambda: vars(agent).update(bonus=torch.tensor([3.0, 4.0], dtype=torch.float64)),
        lambda: vars(agent).update(number=20.0),
    ):
        change()
        expected = copy.deepcopy(agent).update(*batch)
        assert_close(update(agent, *batch), expected, rtol=1e-4, atol=1e-4)
        losses.append(expected["losses/q_values"].sum() + expected["losses/td_loss"])
    assert torch.stack(losses).diff().abs().min() > 0.1  # Each change did matter.


def test_dropout_and_batch_norm_train_only_in_the_update_and_reach_the_target(script):
    name = get_script_name(script)
    layers = "nn.BatchNorm1d({}), nn.Dropout(0.5)".format("width" if name == "dqn_atari" else "output_size")
    edits = {"dqn_atari": ("nn.LayerNorm(width)", layers)}
    edits["td7_continuous"] = "yield activation()", f"yield nn.Sequential(activation(), {layers})"
    script = import_patched_script(name, edits.get(name, ("nn.ReLU())", f"nn.Sequential(nn.ReLU(), {layers}))")))
    args = make_small_args(script, total_timesteps=111 if "dqn" in name else 112)  # The target has just been updated.
    directory = script.train(args)
    model = load_saved_state(directory, "model.pt")
    online_names = {"target_network": "q_network", "target_actor": "actor", "fixed_encoder": "encoder"}
    online_names |= {"target_critic": "critic", "target_critics": "critics"}
    for target in online_names.keys() & model.keys():
        online = model[online_names[target]]
        for key in [key for key in online if "running" in key or "tracked" in key]:
            assert torch.equal(model[target][key], online[key]) and online[key].abs().sum() > 0
    agent, buffer = make_agent_and_buffer(script, args)
    (agent.update if "dqn" in name else agent.update_critic)(*buffer.sample())
    assert not any(layer.training for network in get_networks(agent).values() for layer in network.modules())
    # Dropout would draw from PyTorch's generator.
    policy, obs = script.load_policy(directory), script.make_env(args).reset(seed=0)[0]
    before = torch.get_rng_state()
    policy(obs)
    assert torch.equal(before, torch.get_rng_state())


NORMALIZE = insert_code("make_env", "env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))")


@pytest.mark.parametrize("name", ["dqn_lunar", "td3_continuous"])
@pytest.mark.parametrize(
    ("env", "edits"), [("LargeOffsetEnv", [NORMALIZE]), ("NormalizedEnv", [])], ids=["make_env", "inside"]
)
def test_normalizing_wrappers_resume_and_are_frozen_in_evaluation(name, env, edits):
    record_first_obs = (
        "        obs, info = env.reset(",
        "        FIRST.append(env.reset(seed=0)[0].item())\n        obs, info = env.reset(",
    )
    script = import_patched_script(
        name, *edits, record_first_obs, ("FORMAT_VERSION = 3", "FIRST = []\nFORMAT_VERSION = 3")
    )
    directory = assert_resumes_exactly(script, make_toy_args(script, env, {"reward": 50.0}, eval_episodes=2))
    logged = read_scalars(directory)
    assert {value for tag in ("charts/episodic_return", "eval/mean_return") for _, value in logged[tag]} == {150}

    # An episode shows 1000, and then 1001.5, 1002.5 and 1003.5 on average.
    rms = torch.load(directory / "model.pt", weights_only=True)["wrappers"]["NormalizeObservation 0"]["obs_rms"]
    mean, variance = rms["mean"]["ndarray"].item(), rms["var"]["ndarray"].item()
    assert (rms["count"], mean) == (pytest.approx(401, abs=0.01), pytest.approx(1001.87, abs=0.1))
    assert evaluate(script, directory) == [150, 150]
    assert script.FIRST[-4:] == pytest.approx([(1000 - mean) / np.sqrt(variance)] * 4, abs=1e-4)


def test_custom_wrapper_state_is_saved():
    center = """class Center(gym.ObservationWrapper):
    def observation(self, obs):
        self.seen, self.sum = getattr(self, "seen", 0) + 1, getattr(self, "sum", 0) + obs
        return obs - self.sum / self.seen
env = Center(env)"""
    script = import_patched_script("dqn_lunar", insert_code("make_env", center))
    model = torch.load(
        assert_resumes_exactly(script, make_toy_args(script, "LargeOffsetEnv")) / "model.pt", weights_only=True
    )
    assert model["wrappers"]["Center 0"]["seen"] == 401


def test_exception_in_update_propagates():
    script = import_patched_script("dqn_lunar", ("F.mse_loss(q, target", "F.mse_loss(q, tagret"))
    with pytest.raises(NameError, match="tagret"):
        script.train(make_small_args(script, compile=True))


def test_divergence_raises_and_saves_no_invalid_weights():
    with pytest.raises(gym.error.Error, match="lower --learning-rate"):
        dqn_lunar.train(make_small_args(dqn_lunar, learning_rate=1e30, max_grad_norm=0))
    (directory,) = Path("runs").iterdir()
    assert all(x.isfinite().all() for x in load_saved_state(directory)["agent"]["q_network"].values())


def test_exception_after_minimize_applies_the_update_once():
    failure = "self.optimizer.minimize(loss)\n        raise RuntimeError('after the step')"
    script = import_patched_script("dqn_lunar", ("self.optimizer.minimize(loss)", failure))
    args = make_small_args(script, compile=True)
    agent, buffer = make_agent_and_buffer(script, args)
    (update,) = compile_updates(script, args, agent, buffer.sample())
    with pytest.raises(RuntimeError, match="after the step"):
        update(agent, *buffer.sample())
    assert agent.optimizer.step_count == 1


def test_torch_adam_beside_adam_does_not_recompile_at_every_call(capsys):
    extra_step = "self.extra.zero_grad()\n        self.probe(obs).mean().backward()\n        self.extra.step()"
    script = import_patched_script(
        "dqn_lunar",
        insert_code("__init__", "self.probe = nn.Linear(8, 1)\nself.extra = torch.optim.Adam(self.probe.parameters())"),
        ("self.optimizer.minimize(loss)", f"self.optimizer.minimize(loss)\n        {extra_step}"),
    )
    state = load_saved_state(script.train(make_small_args(script, compile=True, keep_checkpoint=True)))["agent"]
    printed = capsys.readouterr().out
    assert (printed.count("Compiling"), printed.count("runs eagerly")) == (1, 1)
    assert state["optimizer"]["step_count"] == state["extra"]["state"][0]["step"] == 130
