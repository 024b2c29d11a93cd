"""The GPU path: `make test-cuda`. Without a GPU, meta tensors still catch a tensor on the wrong device."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from helpers import (
    CPU,
    assert_same_run,
    compile_updates,
    evaluate,
    get_networks,
    get_updates,
    import_patched_script,
    insert_code,
    make_agent_and_buffer,
    make_small_args,
    read_scalars,
    resume,
    train_until_signal,
)
from torch.testing import assert_close

import dqn_lunar

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU here")


def test_replay_and_updates_stay_on_the_device(script):
    """A meta tensor has no values, so any copy to the host or synchronization raises."""
    meta = torch.device("meta")
    args = make_small_args(script, **({"prioritized": True} if hasattr(script.Args, "prioritized") else {}))
    agent, buffer = make_agent_and_buffer(script, args, meta)
    batch = buffer.sample()
    assert {tensor.device for tensor in batch} == {meta}
    for method, inputs in get_updates(agent, batch):
        metrics = method(agent, *inputs)
        assert {value.device for value in metrics.values()} == {meta}
        if "losses/td_error" in metrics:
            buffer.update_priorities(metrics["losses/td_error"])
    for optimizer in (x for x in vars(agent).values() if isinstance(x, script.Adam)):
        assert {x.device for x in (optimizer.lr, optimizer.step_count, *optimizer.exp_avgs)} == {meta}


def test_update_mutates_only_parameters(script):
    """Otherwise PyTorch would quietly do without the graph."""
    changed = []

    def inspect(traced, examples):
        def call(*tensors):
            versions = [x._version for x in tensors]
            outputs = traced(*tensors)
            changed.extend(x for x, version in zip(tensors, versions, strict=True) if x._version != version)
            return outputs

        return call

    script.configure_torch(make_small_args(script, compile=True))
    agent, buffer = make_agent_and_buffer(script, make_small_args(script))
    for method, inputs in get_updates(agent, buffer.sample()):
        torch.compile(method, backend=inspect, dynamic=False)(agent, *inputs)
    assert changed and all(isinstance(x, torch.nn.Parameter) for x in changed)


def test_resume_uses_a_gpu_that_has_become_available(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    directory = train_until_signal(dqn_lunar, make_small_args(dqn_lunar, cuda=True), 10)
    assert dqn_lunar.parse_args(["--resume", str(directory)]).cuda


@requires_gpu
def test_graph_equals_eager(script):
    args, device = make_small_args(script, cuda=True, compile=True), torch.device("cuda")
    agent, buffer = make_agent_and_buffer(script, args, device)
    compiled_updates = compile_updates(script, args, agent, buffer.sample())
    torch._dynamo.utils.counters.clear()
    for step in range(8):
        for compiled, (method, inputs) in zip(compiled_updates, get_updates(agent, buffer.sample()), strict=True):
            reference_agent = copy.deepcopy(agent)
            torch.manual_seed(step)
            expected = method(reference_agent, *(x.to(device) for x in inputs))
            torch.manual_seed(step)
            assert_close(compiled(agent, *inputs), expected, rtol=1e-2, atol=1e-3)
            assert_close(
                get_networks(agent).state_dict(), get_networks(reference_agent).state_dict(), rtol=0, atol=2e-3
            )
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@requires_gpu
def test_python_number_is_not_frozen_in_a_graph():
    metric = '{"losses/td_loss"', '{"mine/phase": loss.detach() * 0 + self.phase, "losses/td_loss"'
    script = import_patched_script("dqn_lunar", metric, insert_code("loop", "agent.phase = float(step >= 150)"))
    assert read_scalars(script.train(make_small_args(script, cuda=True, compile=True)))["mine/phase"] == [
        (100, 0),
        (200, 1),
        (300, 1),
    ]


@requires_gpu
@pytest.mark.parametrize("graph", [False, True])
def test_resume_is_exact(script, graph):
    args = make_small_args(script, cuda=True, compile=graph)
    assert_same_run(resume(script, train_until_signal(script, args, 157)), script.train(args))


@requires_gpu
@pytest.mark.parametrize("trained_on_gpu", [False, True])
def test_checkpoints_and_models_load_on_either_device(script, trained_on_gpu):
    here, there = ("--cuda", "--no-cuda") if trained_on_gpu else ("--no-cuda", "--cuda")
    directory = resume(script, train_until_signal(script, make_small_args(script, cuda=trained_on_gpu), 157), there)
    leaves = torch.utils._pytree.tree_leaves(torch.load(directory / "model.pt", weights_only=True))
    assert {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)} == {CPU}
    assert len(evaluate(script, directory, here)) == 1


@requires_gpu
def test_vector_step_synchronizes_once(script):
    def count_synchronizations(total_timesteps):
        settings = dict(num_envs=2, total_timesteps=total_timesteps, eval_frequency=0, checkpoint_frequency=0)
        settings |= dict(start_e=0, end_e=0, prioritized=True) if hasattr(script.Args, "end_e") else {}
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            mock.patch.object(script, "evaluate", return_value=([{"raw_return": 0.0}], 0.0)),
        ):
            torch.cuda.set_sync_debug_mode("warn")
            script.train(make_small_args(script, cuda=True, **settings))
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)

    assert count_synchronizations(98) - count_synchronizations(58) == 20
