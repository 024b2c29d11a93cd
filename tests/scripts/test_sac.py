"""SAC against torch.distributions, its equations, and a soft Q value that can be worked out by hand."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    get_networks,
    load_saved_state,
    make_agent_and_buffer,
    make_small_args,
    make_toy_args,
    perturb_parameters,
    read_scalars,
    step_optimizer,
    train_agent,
)
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

import sac_continuous as sac

FAST = dict(actor_hidden_sizes=(32,), critic_hidden_sizes=(32,), batch_size=64, policy_frequency=1, tau=0.1)


def sample_reference(actor_output, noise):
    mean, log_std = actor_output.chunk(2, dim=1)
    transform = TanhTransform(cache_size=1)
    action = transform(mean + log_std.exp() * noise)
    log_prob = TransformedDistribution(Normal(mean, log_std.exp()), transform).log_prob(action)
    return action, log_prob.sum(dim=1, keepdim=True)


def test_squashed_log_prob_matches_torch_distributions():
    torch.manual_seed(0)
    mean, log_std, noise = 8 * torch.randn(500, 3), 6 * torch.rand(500, 3) - 4, torch.randn(500, 3)
    actor_output = torch.cat([mean, log_std], dim=1)
    expected = [x.float() for x in sample_reference(actor_output.double(), noise.double())]
    assert (expected[0].abs() == 1).any()  # tanh saturates, where log(1 - tanh^2) would be infinite.
    assert_close(list(sac.sample_squashed_gaussian(actor_output, noise)), expected, rtol=1e-4, atol=1e-4)


def test_update_matches_the_equations():
    agent, buffer = make_agent_and_buffer(sac, make_small_args(sac, alpha=0.3, tau=0.1))
    perturb_parameters(agent.target_critics)
    reference, log_alpha = copy.deepcopy(get_networks(agent)), torch.tensor(0.3).log().requires_grad_()
    parameter_lists = reference.critics.parameters(), reference.actor.parameters(), [log_alpha]
    critic_adam, actor_adam, alpha_adam = (torch.optim.Adam(parameters, 1e-3) for parameters in parameter_lists)
    for seed in range(4):
        obs, action, reward, discount, next_obs = batch = buffer.sample()
        alpha = log_alpha.exp().item()
        torch.manual_seed(seed)
        with torch.no_grad():
            next_action, next_log_prob = sample_reference(reference.actor(next_obs), torch.randn(8, 3))
            next_q = torch.minimum(*(critic(next_obs, next_action) for critic in reference.target_critics))
            target = reward + discount * (next_q - alpha * next_log_prob)
        critic_loss = sum((critic(obs, action) - target).square().mean() for critic in reference.critics)
        step_optimizer(critic_adam, critic_loss)
        new_action, log_prob = sample_reference(reference.actor(obs), torch.randn(8, 3))
        actor_loss = (alpha * log_prob - torch.minimum(*(q(obs, new_action) for q in reference.critics))).mean()
        step_optimizer(actor_adam, actor_loss)
        step_optimizer(alpha_adam, (-log_alpha.exp() * (log_prob.detach() - 3)).mean())
        for target_param, param in zip(
            reference.target_critics.parameters(), reference.critics.parameters(), strict=True
        ):
            target_param.data = 0.9 * target_param.data + 0.1 * param.data

        torch.manual_seed(seed)
        metrics = agent.update_critic(*batch) | agent.update_actor(obs)
        assert_close(
            [metrics["losses/qf_loss"], metrics["losses/actor_loss"]], [critic_loss, actor_loss], rtol=1e-4, atol=1e-5
        )
    assert_close(get_networks(agent).state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)
    assert_close(agent.log_alpha, log_alpha)


def test_soft_q_value_includes_the_entropy_bonus():
    """With a constant reward of 1 the policy maximizes entropy H, and Q = (1 + gamma * alpha * H) / (1 - gamma)."""
    settings = dict(gamma=0.5, alpha=2.0, autotune=False, total_timesteps=900, learning_rate=3e-3, eval_episodes=100)
    directory, agent = train_agent(sac, make_toy_args(sac, "ConstantStateEnv", **FAST, **settings))
    max_entropy = 0.6837  # of a squashed Gaussian; the uniform distribution has log(2)
    q_values, _ = agent.predict_values(np.float32([[0]]), np.random.default_rng(0))
    assert q_values == pytest.approx([(1 + 0.5 * 2 * max_entropy) / 0.5], abs=0.1)
    assert read_scalars(directory)["eval/q_bias"][-1][1] == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize(("autotune", "expected"), [(True, 0.7), (False, 0.2)])
def test_init_from_loads_only_a_learned_temperature(autotune, expected):
    source = sac.train(make_toy_args(sac, alpha=0.7, total_timesteps=1))
    directory = sac.train(make_toy_args(sac, alpha=0.2, autotune=autotune, init_from=source, total_timesteps=1))
    assert load_saved_state(directory, "model.pt")["log_alpha"].exp() == pytest.approx(expected)


def test_temperature_moves_the_entropy_to_its_target():
    settings = dict(alpha=0.1, total_timesteps=1_500, learning_rate=5e-3, buffer_size=2_000)
    directory = sac.train(make_toy_args(sac, "QuadraticRewardEnv", {"actions": "asymmetric"}, **FAST, **settings))
    entropies = [value for _, value in read_scalars(directory)["losses/entropy"]]
    assert np.mean(entropies[-4:]) == pytest.approx(-2, abs=0.5)
