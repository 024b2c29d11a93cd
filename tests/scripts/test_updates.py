"""Each update against its equation, written out one transition at a time, and compiled against eager."""

import copy

import pytest
import torch
from helpers import (
    compile_updates,
    get_networks,
    get_script_name,
    get_updates,
    make_agent_and_buffer,
    make_small_args,
    make_toy_args,
    perturb_parameters,
    read_json,
    step_optimizer,
)
from torch.testing import assert_close

import ddpg_continuous
import dqn_atari
import dqn_lunar
import td3_continuous


def compute_reference_q(network, obs, dueling):
    features = network.body((obs[None] - network.mean_frame) / 64 if obs.dtype == torch.uint8 else obs[None])[0]
    head = network.head(features)
    return network.value(features) + head - sum(head) / len(head) if dueling else head


@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("double_q", [False, True])
@pytest.mark.parametrize("script", [dqn_lunar, dqn_atari], ids=get_script_name)
def test_dqn_update_matches_the_equation(script, double_q, dueling):
    own = {"huber": True} if script is dqn_atari and dueling else {}
    args = make_small_args(script, double_q=double_q, dueling=dueling, max_grad_norm=0.5, **own)
    agent, buffer = make_agent_and_buffer(script, args)
    perturb_parameters(agent.target_network)
    online, target = copy.deepcopy(agent.q_network), agent.target_network
    optimizer = torch.optim.Adam(online.parameters(), args.learning_rate, eps=agent.optimizer.eps)
    for _ in range(3):
        online.load_state_dict(agent.q_network.state_dict())  # so that rounding cannot add up
        batch, errors, losses, values = [*buffer.sample()[:5], torch.rand(8, 1)], [], [], []
        for obs, action, reward, discount, next_obs, weight in zip(*batch, strict=True):
            with torch.no_grad():
                best = compute_reference_q(online if double_q else target, next_obs, dueling).argmax()
                y = reward + discount * compute_reference_q(target, next_obs, dueling)[best]
            values.append(compute_reference_q(online, obs, dueling)[int(action)])
            errors.append(error := abs(values[-1] - y[0]))
            huber = error**2 / 2 if error < 1 else error - 0.5
            losses.append(weight[0] * (huber if own else error**2))
        loss = sum(losses) / len(losses)
        step_optimizer(optimizer, loss, 0.5)
        expected = {"losses/q_values": torch.stack(values)[:, None], "losses/td_error": torch.stack(errors)[:, None]}
        expected["losses/td_loss"] = loss
        assert_close(agent.update(*batch), expected, rtol=1e-4, atol=1e-5)
        assert_close(agent.q_network.state_dict(), online.state_dict(), rtol=0, atol=0.1 * args.learning_rate)


def test_advantage_learning_subtracts_the_clipped_action_gap():
    agent, buffer = make_agent_and_buffer(dqn_atari, make_small_args(dqn_atari, dueling=False, advantage_learning=0.5))
    for network, values in (agent.q_network, torch.zeros(9)), (agent.target_network, torch.arange(9.0)):
        network.head.weight.data.zero_()
        network.head.bias.data.copy_(values)
    obs, _, _, _, next_obs, weight = buffer.sample()
    action, reward, discount = torch.arange(1.0, 9)[:, None], torch.full((8, 1), 10.0), torch.zeros(8, 1)
    td_error = agent.update(obs, action, reward, discount, next_obs, weight)["losses/td_error"]
    assert td_error.flatten().tolist() == [8.5] * 5 + [9, 9.5, 10]  # Q is 0, and the gaps run from 7 down to 0.


def test_self_predictive_loss_matches_the_equation():
    args = make_small_args(dqn_atari, double_q=False, self_predictive=True, self_predictive_weight=5)
    agent, buffer = make_agent_and_buffer(dqn_atari, args)
    perturb_parameters(agent.target_network)
    online, target = copy.deepcopy(agent.q_network), agent.target_network
    batch, td_losses, model_losses = list(buffer.sample()), [], []
    batch[2], batch[3] = 5 * torch.rand(8, 1), torch.tensor([[0.0], [0.9]] * 4)  # rewards and discounts
    for obs, action, reward, discount, next_obs, _ in zip(*batch, strict=True):
        (q, features), (next_q, next_features) = online(obs[None]), target(next_obs[None])
        td_losses.append((q[0, int(action)] - reward[0] - discount[0] * next_q.max()) ** 2)
        prediction = online.model(torch.cat([features[0], torch.eye(9)[int(action)]]))
        likelihood = prediction[1].sigmoid() if discount == 0 else 1 - prediction[1].sigmoid()
        feature_loss = (prediction[2:] - next_features[0]).square().mean()
        model_losses.append(feature_loss + 0.003 * (prediction[0] - reward[0]) ** 2 - 0.1 * likelihood.log())
    td_loss, model_loss = sum(td_losses) / 8, sum(model_losses) / 8
    gradients = torch.autograd.grad(td_loss + 5 * batch[2].square().mean() * model_loss, list(online.parameters()))
    metrics = agent.update(*batch)
    assert_close([metrics["losses/td_loss"], metrics["losses/model_loss"]], [td_loss, model_loss], rtol=1e-4, atol=1e-5)
    assert_close(agent.optimizer.exp_avgs, [0.1 * gradient for gradient in gradients], rtol=1e-3, atol=1e-4)
    agent.update(*batch[:2], torch.zeros(8, 1), *batch[3:])
    assert_close(agent.mean_squared_reward.data, batch[2].square().mean() / 2)  # the mean over both batches


@pytest.mark.parametrize("tau", [1.0, 0.25])
@pytest.mark.parametrize("script", [dqn_lunar, dqn_atari], ids=get_script_name)
def test_soft_update_interpolates_by_tau(script, tau):
    agent, _ = make_agent_and_buffer(script, make_small_args(script))
    perturb_parameters(agent.target_network)
    online, before = agent.q_network.state_dict(), copy.deepcopy(agent.target_network.state_dict())
    script.soft_update(agent.target_network, agent.q_network, tau)
    assert_close(agent.target_network.state_dict(), {k: tau * online[k] + (1 - tau) * before[k] for k in online})


@pytest.mark.parametrize(("script", "critics"), [(ddpg_continuous, 1), (td3_continuous, 2), (td3_continuous, 3)])
def test_actor_critic_update_matches_the_equations(script, critics):
    td3 = script is td3_continuous
    extra = dict(num_critics=critics, policy_noise=0.9, noise_clip=0.7, layer_norm=critics == 3) if td3 else {}
    agent, buffer = make_agent_and_buffer(
        script, make_small_args(script, tau=0.1, actor_learning_rate=3e-3, critic_learning_rate=1e-2, **extra)
    )
    names = ["actor", "critics", "target_actor", "target_critics"]
    four = torch.nn.ModuleList(getattr(agent, name if td3 else name.rstrip("s")) for name in names)
    perturb_parameters(four[2:])
    actor, qs, target_actor, target_qs = reference = copy.deepcopy(four)
    actor_adam, critic_adam = torch.optim.Adam(actor.parameters(), 3e-3), torch.optim.Adam(qs.parameters(), 1e-2)
    qs, target_qs = (qs, target_qs) if td3 else ([qs], [target_qs])
    for step in range(5):
        batch, errors = buffer.sample(), []
        torch.manual_seed(step)
        noises = (0.9 * torch.randn(8, 3)).clamp(-0.7, 0.7) * td3
        for obs, action, reward, discount, next_obs, noise in zip(*batch, noises, strict=True):
            next_action = (target_actor(next_obs[None]) + noise).clamp(-1, 1)
            y = reward.item() + discount.item() * min(q(next_obs[None], next_action).item() for q in target_qs)
            errors.append([(q(obs[None], action[None]).sum() - y) ** 2 for q in qs])
        losses = [sum(column) / 8 for column in zip(*errors, strict=True)]
        step_optimizer(critic_adam, sum(losses))
        actor_loss = -sum(qs[0](obs[None], actor(obs[None])).sum() for obs in batch[0]) / 8
        step_optimizer(actor_adam, actor_loss)
        for target, online in zip(reference[2:].parameters(), reference[:2].parameters(), strict=True):
            target.data = 0.9 * target.data + 0.1 * online.data

        torch.manual_seed(step)
        metrics = agent.update_critic(*batch) | agent.update_actor(batch[0])
        assert_close([metrics[f"losses/qf{i + 1}_loss"] for i in range(critics)], losses, rtol=1e-4, atol=1e-5)
        assert_close(metrics["losses/actor_loss"], actor_loss, rtol=1e-4, atol=1e-5)
    assert_close(four.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def test_compiled_equals_eager_in_one_graph_and_never_recompiles(script, capsys):
    """Each update starts from one state in both, so that no machine's rounding can add up."""
    args = make_small_args(script, compile=True)
    agent, buffer = make_agent_and_buffer(script, args)
    compiled_updates = compile_updates(script, args, agent, buffer.sample())
    torch._dynamo.utils.counters.clear()
    for step in range(6):
        for compiled, (method, inputs) in zip(compiled_updates, get_updates(agent, buffer.sample()), strict=True):
            reference_agent = copy.deepcopy(agent)
            torch.manual_seed(step)
            expected = method(reference_agent, *inputs)
            torch.manual_seed(step)
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                assert_close(compiled(agent, *inputs), expected, rtol=1e-3, atol=1e-4)
            # Adam's first steps magnify the rounding of a gradient near 0, so compare the averages, which are linear.
            for name in [name for name in vars(agent) if name.endswith("optimizer")]:
                actual, expected = (
                    torch.cat([x.flatten() for x in getattr(one, name).exp_avgs]) for one in (agent, reference_agent)
                )
                assert (actual - expected).norm() <= 1e-2 * expected.norm()
            actual, expected = (
                torch.cat([p.flatten() for p in get_networks(one).parameters()]) for one in (agent, reference_agent)
            )
            assert ((actual - expected).abs() > 0.01 * args.learning_rate).float().mean() < 0.01
    assert "eagerly" not in capsys.readouterr().out
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= len(compiled_updates)


def test_bf16_q_values_are_within_its_rounding_of_fp32():
    values = {}
    for precision in ("bf16", "fp32"):
        agent, buffer = make_agent_and_buffer(dqn_atari, make_small_args(dqn_atari, batch_size=32, precision=precision))
        values[precision] = agent.predict(buffer.sample()[0])
    assert values["bf16"].dtype == agent.q_network.head.weight.dtype == torch.float32
    assert 0 < (values["bf16"] - values["fp32"]).abs().max() < 8 * 2**-8 * values["fp32"].abs().max()


@pytest.mark.parametrize(("has_bf16", "batch_size", "choice"), [(1, 256, "bf16"), (0, 256, "fp32"), (1, 8, "fp32")])
def test_auto_precision_selects_bf16_only_where_faster(monkeypatch, has_bf16, batch_size, choice, capsys):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bool(has_bf16))
    args = make_toy_args(td3_continuous, batch_size=batch_size, critic_hidden_sizes=(256, 256), total_timesteps=1)
    config = read_json(td3_continuous.train(args))
    assert (config["args"]["precision"], config["precision"]) == ("auto", choice)
    assert f"in {choice}" in capsys.readouterr().out
