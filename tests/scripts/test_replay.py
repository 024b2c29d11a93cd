"""The replay buffers: what they hold, and how often each transition is sampled."""

from unittest import mock

import numpy as np
import pytest
import torch
from helpers import CPU, add_transition, get_script_name
from hypothesis import example, given, settings
from hypothesis import strategies as st
from replay_check import compare_with_list, make_empty_buffer
from torch.utils._python_dispatch import TorchDispatchMode

import dqn_atari
import dqn_lunar
import td7_continuous

DQN = pytest.mark.parametrize("script", [dqn_atari, dqn_lunar], ids=get_script_name)
PRIORITIZED = pytest.mark.parametrize("script", [dqn_atari, dqn_lunar, td7_continuous], ids=get_script_name)


@DQN
@settings(max_examples=60)
@given(
    episodes=st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=6),
    size_per_env=st.integers(1, 20),
    n_step=st.integers(1, 5),
    num_envs=st.integers(1, 3),
)
@example(episodes=[(12, True), (1, False), (12, False)], size_per_env=1, n_step=5, num_envs=3)
def test_sample_returns_the_observed_transitions(script, episodes, size_per_env, n_step, num_envs):
    torch.manual_seed(0)
    compare_with_list(script, episodes, size_per_env, n_step, num_envs)


def test_atari_buffer_stores_each_frame_once():
    args = dqn_atari.Args(buffer_size=100_000)
    env = dqn_atari.make_env(args)
    buffer = dqn_atari.ReplayBuffer(args, env.observation_space, env.action_space, CPU)
    assert sum(getattr(x, "nbytes", 0) for x in vars(buffer).values()) < 1.02 * 100_000 * 56 * 56


@given(st.sampled_from([1, 2, 4]), st.integers(1, 3), st.integers(1, 3), st.sampled_from([torch.uint8, torch.float32]))
def test_to_channels_last_keeps_the_values(stack_size, batch_size, height, dtype):
    stacks = torch.arange(batch_size * stack_size * height * 5).view(batch_size, stack_size, height, 5).to(dtype)
    with mock.patch.object(dqn_atari, "STACK_SIZE", stack_size):
        result = dqn_atari.to_channels_last(stacks)
    assert torch.equal(result, stacks) and result.is_contiguous(memory_format=torch.channels_last)


def test_atari_buffer_rejects_float_frames():
    buffer, shape = make_empty_buffer(dqn_atari, buffer_size=20)
    obs = np.full(shape, 0.5, np.float32)
    with pytest.raises(TypeError, match="float32.*uint8"):
        add_transition(buffer, obs, 0, 0.0, 1.0, obs, 0)


def test_atari_warm_up_bounds_the_pending_priorities():
    buffer, shape = make_empty_buffer(dqn_atari, buffer_size=5_000)
    for _ in range(1_500):
        add_numbered_transition(buffer, shape, 0)
        assert len(buffer.pending_priorities) <= 1_000
    buffer.sample()
    assert buffer.priorities.values.sum() == 1_500


def add_numbered_transition(buffer, shape, number):
    obs = np.full(shape, number, np.uint8)
    add_transition(buffer, obs, number, 0.0, 1.0, obs, 0)


@DQN
def test_prioritized_frequencies_and_weights_match_the_formulas(script):
    torch.manual_seed(0)
    buffer, shape = make_empty_buffer(script, prioritized=True, batch_size=40_000, buffer_size=20)
    errors = torch.tensor([0.0, 0.24, 0.99, 8.99])
    for number in range(4):
        add_numbered_transition(buffer, shape, number)
    buffer.update_priorities(errors[buffer.sample()[1].long()])
    add_numbered_transition(buffer, shape, 4)  # A new transition gets the maximum priority.

    probabilities = np.array([0.1, 0.5, 1, 3, 3]) / 7.6  # in proportion to (error + 0.01) ** 0.5
    _, action, *_, weight = buffer.sample()
    sampled = action.long().flatten().numpy()
    assert np.bincount(sampled) / len(sampled) == pytest.approx(probabilities, abs=0.008)
    expected_weights = (5 * probabilities) ** -0.5
    assert weight.flatten().numpy() == pytest.approx(expected_weights[sampled] / expected_weights.max(), rel=1e-5)


@DQN
def test_default_sampling_is_uniform_with_weight_1(script):
    torch.manual_seed(0)
    buffer, shape = make_empty_buffer(script, batch_size=40_000, buffer_size=20)
    for number in range(4):
        add_numbered_transition(buffer, shape, number)
    _, action, *_, weight = buffer.sample()
    assert action.long().flatten().bincount() / len(action) == pytest.approx([0.25] * 4, abs=0.008)
    assert (weight == 1).all()


@PRIORITIZED
@settings(max_examples=20)
@given(st.lists(st.dictionaries(st.integers(0, 199), st.sampled_from([0, 0.5, 2, 1e9]), min_size=1), min_size=1))
def test_priorities_match_a_plain_array(script, updates):
    torch.manual_seed(0)
    priorities, expected = script.SumTree(200, CPU), np.zeros(200)
    for update in [*updates, {7: 1.0}]:
        priorities.update(torch.tensor(list(update)), torch.tensor(list(update.values())).float())
        expected[list(update)] = list(update.values())
        assert priorities.get_max() == max(1, expected.max())
    frequencies = priorities.sample_indices(20_000).bincount(minlength=200).numpy() / 20_000
    assert frequencies == pytest.approx(expected / expected.sum(), abs=0.015)
    assert not frequencies[expected == 0].any()


class ElementCounter(TorchDispatchMode):
    element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        self.element_count += output.numel()
        return output


@PRIORITIZED
def test_sampling_cost_is_independent_of_outliers(script):
    priorities, element_counts = script.SumTree(1_000_000, CPU), []
    priorities.update(torch.arange(64), torch.ones(64))
    for outlier in 1.0, 1e9:
        priorities.update(torch.tensor([5]), torch.tensor([outlier]))
        with ElementCounter() as counter:
            priorities.sample_indices(256)
        element_counts.append(counter.element_count)
    assert element_counts[0] == element_counts[1] < 100_000


@pytest.mark.parametrize(("free_bytes", "uses_gpu"), [(10**6, True), (10**3, False)])
def test_storage_falls_back_to_the_host(free_bytes, uses_gpu):
    with (
        mock.patch.object(torch.cuda, "mem_get_info", return_value=(free_bytes, 10**6)),
        mock.patch.object(torch, "zeros_like", return_value=torch.empty(0, device="meta")),
    ):
        storage = dqn_lunar.allocate_storage((100, 10), np.float32, torch.device("cuda"))
    assert storage.is_meta == uses_gpu
