"""TD7's update against its equations, and each of its ideas with its flag and without."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    add_transition,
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
from torch.testing import assert_close

import td7_continuous as td7


def normalize(x):
    return x / x.abs().mean()


def embed(encoder, obs, action):
    z_s = normalize(encoder.f(obs))
    return z_s, encoder.g(torch.cat([z_s, action]))


def select_action(actor, encoder, obs):
    return actor.head(actor.body(torch.cat([normalize(actor.first(obs)), normalize(encoder.f(obs))]))).tanh()


def compute_q(critic, encoder, obs, action):
    own = normalize(critic.first(torch.cat([obs, action])))
    return critic.head(critic.body(torch.cat([own, *embed(encoder, obs, action)]))).sum()


@pytest.mark.parametrize("prioritized", [True, False])
def test_update_matches_the_equations(prioritized):
    rates = dict(learning_rate=1e-3, actor_learning_rate=3e-3, critic_learning_rate=1e-2)
    args = make_small_args(td7, policy_noise=0.9, noise_clip=0.7, prioritized=prioritized, clip_targets=False, **rates)
    agent, buffer = make_agent_and_buffer(td7, args)
    perturb_parameters(get_networks(agent))
    reference = copy.deepcopy(get_networks(agent))
    learners = zip([reference.encoder, reference.actor, reference.critics], rates.values(), strict=True)
    encoder_adam, actor_adam, critic_adam = (torch.optim.Adam(net.parameters(), rate) for net, rate in learners)
    for step in range(3):
        batch, residuals, errors = buffer.sample(), [], []
        torch.manual_seed(step)
        noises = (0.9 * torch.randn(8, 3)).clamp(-0.7, 0.7)
        for obs, action, reward, discount, next_obs, noise in zip(*batch, noises, strict=True):
            residuals.append(
                embed(reference.encoder, obs, action)[1] - normalize(reference.encoder.f(next_obs)).detach()
            )
            next_action = (select_action(reference.target_actor, reference.target_encoder, next_obs) + noise).clamp(
                -1, 1
            )
            y = reward + discount * min(
                compute_q(q, reference.target_encoder, next_obs, next_action) for q in reference.target_critics
            )
            errors.append(
                torch.stack(
                    [abs(compute_q(q, reference.fixed_encoder, obs, action) - y.item()) for q in reference.critics]
                )
            )
        errors = torch.stack(errors)
        losses = torch.where(errors < 1, errors**2 / 2, errors - 0.5) if prioritized else errors**2
        expected = {"losses/td_error": errors.amax(dim=1, keepdim=True), "losses/qf_loss": losses.sum() / 8}
        expected["losses/encoder_loss"] = torch.stack(residuals).square().mean()
        step_optimizer(encoder_adam, expected["losses/encoder_loss"])
        step_optimizer(critic_adam, expected["losses/qf_loss"])
        chosen = [(obs, select_action(reference.actor, reference.fixed_encoder, obs)) for obs in batch[0]]
        values = [compute_q(q, reference.fixed_encoder, *pair) for pair in chosen for q in reference.critics]
        expected["losses/actor_loss"] = -sum(values) / 16
        step_optimizer(actor_adam, expected["losses/actor_loss"])

        torch.manual_seed(step)
        metrics = agent.update_encoder(*batch[:2], batch[-1]) | agent.update_critic(*batch)
        metrics |= agent.update_actor(batch[0])
        assert_close({tag: metrics[tag] for tag in expected}, expected, rtol=1e-4, atol=1e-5)
    assert_close(get_networks(agent).state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)
    obs = batch[0][0]
    assert_close(
        torch.from_numpy(agent.select_actions(obs[None].numpy())[0]),
        select_action(agent.actor, agent.fixed_encoder, obs),
    )


def test_frozen_networks_change_only_at_target_updates():
    def train_model(updates):
        return load_saved_state(
            td7.train(make_small_args(td7, total_timesteps=40 + updates, learning_rate_decay=0)), "model.pt"
        )

    first, second, later = train_model(24), train_model(48), train_model(71)
    for model in second, later:
        assert_close(model["target_encoder"], first["encoder"], rtol=0, atol=0)
        for copied, learner in ("fixed_encoder", "encoder"), ("target_actor", "actor"), ("target_critics", "critics"):
            assert_close(model[copied], second[learner], rtol=0, atol=0)
    assert len({model["encoder"]["g.0.weight"].sum().item() for model in (first, second, later)}) == 3


@pytest.mark.parametrize(("clip", "expected"), [(True, [[-3, 5], [2, 10], [2, 10], [10, 10]]), (False, None)])
def test_next_q_is_clipped_to_the_range_at_the_last_target_update(clip, expected):
    agent, buffer = make_agent_and_buffer(td7, make_small_args(td7, clip_targets=clip, batch_size=2))
    obs, action, _, _, next_obs = buffer.sample()

    def compute_targets(rewards, next_qs):
        agent.target_critics, critics = [lambda *_: torch.tensor(next_qs)[:, None]], agent.target_critics
        with mock.patch.object(td7.F, "huber_loss", side_effect=td7.F.huber_loss) as loss:
            agent.update_critic(obs, action, torch.tensor(rewards)[:, None], torch.ones(2, 1), next_obs)
        agent.target_critics = critics
        return loss.call_args.args[1].flatten().tolist()

    seen = [compute_targets([-3.0, 5.0], [7.0, 7.0])]  # No range is known yet, so the next Q counts as 0.
    agent.update_targets()
    seen += [compute_targets([5.0, 5.0], [-50.0, 50.0]) for _ in range(2)]  # The 10 does not widen the range yet.
    agent.update_targets()
    seen.append(compute_targets([13.0, 0.0], [-50.0, 50.0]))
    assert seen == (expected or [[4, 12], [-45, 55], [-45, 55], [-37, 50]])


def test_sampling_matches_the_priorities():
    args = make_toy_args(td7, batch_size=40_000)
    env = td7.make_env(args)
    buffer = td7.ReplayBuffer(args, env.observation_space, env.action_space, CPU)
    torch.manual_seed(0)

    def add(number):
        add_transition(buffer, np.zeros(1), np.zeros(buffer.widths[1]), number, 1.0, np.zeros(1))

    for number in range(4):
        add(number)
    buffer.update_priorities(torch.tensor([0.0, 0.5, 2**2.5, 32.0])[buffer.sample()[2].long()])
    add(4)  # A new transition gets the maximum priority.
    frequencies = buffer.sample()[2].long().flatten().bincount() / 40_000
    assert frequencies.numpy() == pytest.approx(np.array([1, 1, 2, 4, 4]) / 12, abs=0.007)  # max(error, 1) ** 0.4


@pytest.mark.parametrize("prioritized", [True, False])
def test_training_sets_priorities_only_with_the_flag(prioritized):
    args = make_toy_args(
        td7, options={"reward": 50.0}, prioritized=prioritized, total_timesteps=60, keep_checkpoint=True
    )
    priority = load_saved_state(td7.train(args))["buffer"]["priorities"]["values"][0, :60]
    assert (priority.min() >= 1, priority.max() > 4) == (True, prioritized)


@pytest.mark.parametrize("compiled", [False, True])
def test_no_embeddings_learns_without_the_encoder(compiled, capsys):
    settings = dict(embeddings=False, gamma=0.5, total_timesteps=900, learning_rate=5e-3, compile=compiled)
    directory, agent = train_agent(td7, make_toy_args(td7, **settings))
    for encoder in agent.encoder, agent.fixed_encoder:
        perturb_parameters(encoder)
    assert agent.predict_values(np.float32([[0], [1], [2]])) == pytest.approx([1.75, 1.5, 1], abs=0.15)
    assert "losses/encoder_loss" not in read_scalars(directory) and "eagerly" not in capsys.readouterr().out
