"""Small runs of the real scripts, and functions that inspect them."""

import hashlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from offpolicy_tools.migrations import migrate_checkpoint

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ["dqn_lunar", "dqn_atari", "ddpg_continuous", "td3_continuous", "td7_continuous", "sac_continuous"]
CPU = torch.device("cpu")

# Each wraps its buffer and ends several episodes. Tests share these shapes, so that few graphs are compiled.
COMMON = dict(total_timesteps=300, learning_starts=40, buffer_size=110, batch_size=8, eval_frequency=200)
COMMON |= dict(eval_episodes=1, checkpoint_frequency=70, compile=False, cuda=False, num_envs=1)
DQN = dict(double_q=True, dueling=True, n_step=3, target_network_frequency=37, exploration_fraction=0.8)
CONTINUOUS = dict(env_id="Hopper-v5", actor_hidden_sizes=(8,), critic_hidden_sizes=(8,), policy_frequency=3)
SMALL_SETTINGS = {
    "dqn_lunar": COMMON | DQN | dict(hidden_sizes=(8,), train_frequency=2),
    "dqn_atari": COMMON | DQN | dict(env_kwargs={"max_num_frames_per_episode": 400}, train_frequency=16),
    "ddpg_continuous": COMMON | CONTINUOUS,
    "td3_continuous": COMMON | CONTINUOUS,
    "sac_continuous": COMMON | CONTINUOUS,
    "td7_continuous": COMMON | CONTINUOUS | dict(embedding_size=8, target_network_frequency=24),
}


def get_script_name(script):
    return Path(script.__file__).stem


def make_small_args(script, **changes):
    return script.Args(**(SMALL_SETTINGS[get_script_name(script)] | changes))


def make_toy_args(script, env="CounterEnv", options=None, **changes):
    """Settings for one of toy_envs, with the kind of action that suits the script."""
    kwargs = ({} if "dqn" in get_script_name(script) else {"actions": "box"}) | (options or {})
    return make_small_args(script, **({"env_id": f"toy_envs:{env}-v0", "env_kwargs": kwargs} | changes))


def to_argv(settings):
    argv = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{name}" if value else f"--no-{name}")
        else:
            values = value if isinstance(value, tuple) else [json.dumps(value) if isinstance(value, dict) else value]
            argv += [f"--{name}", *map(str, values)]
    return argv


def start_process(path, *argv, **options):
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) | options
    return subprocess.Popen([sys.executable, path, *map(str, argv)], **options)


def import_patched_script(name, *edits):
    """A user's copy of a script, with each (old, new) replaced, imported from the working directory."""
    source = (ROOT / f"{name}.py").read_text()
    for old, new in edits:
        if old not in source:  # Not an assertion, which a test might take for the failure that it expects.
            raise LookupError(f"{name}.py no longer holds {old!r}")
        source = source.replace(old, new)
    module_name = f"edit_{uuid.uuid4().hex}"
    path = Path(module_name, f"{name}.py").resolve()
    path.parent.mkdir()
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(module_name, path)
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def insert_code(location, code):
    """Return an edit that adds lines to any script, at one of the locations that docs/your-own.md names."""
    indent = {"make_env": 4, "__init__": 8, "train": 4, "loop": 12}[location]
    anchor = {
        "make_env": "    return env\n\n\n",
        "__init__": "        self.rng = np.random.default_rng([args.seed, 0])\n",
        "train": "    def get_checkpoint_state() ->",
        "loop": "            # Act.\n",
    }[location]
    return anchor, "".join(f"{' ' * indent}{line}\n" for line in code.splitlines()) + anchor


def make_agent(script, args, device=CPU):
    env = script.make_env(args)
    return script.Agent(args, env.observation_space, env.action_space, device)


def make_agent_and_buffer(script, args, device=CPU):
    """Return an agent, and a buffer filled by a random policy."""
    torch.manual_seed(args.seed)
    env = script.make_env(args)
    spaces = env.observation_space, env.action_space
    agent, buffer = script.Agent(args, *spaces, device), script.ReplayBuffer(args, *spaces, device)
    env.action_space.seed(0)
    obs, episode_step = env.reset(seed=0)[0], 0
    for _ in range(100):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        transition = [obs, action, reward, 0.0 if terminated else args.gamma, next_obs]
        add_transition(buffer, *transition, *([episode_step] if "dqn" in get_script_name(script) else []))
        obs, episode_step = (env.reset()[0], 0) if terminated or truncated else (next_obs, episode_step + 1)
    return agent, buffer


def add_transition(buffer, *columns):
    """Add one transition to a buffer for a single environment."""
    buffer.add(*(np.array([column]) for column in columns))


def compile_updates(script, args, agent, batch):
    script.configure_torch(args)
    return [script.compile_method(args, method, agent.device) for method, _ in get_updates(agent, batch)]


def get_updates(agent, batch):
    """Each update method, with its part of a batch."""
    kind = type(agent)
    if hasattr(kind, "update"):
        return [(kind.update, batch)]
    encoder = [(kind.update_encoder, (*batch[:2], batch[-1]))] if hasattr(kind, "update_encoder") else []
    return [*encoder, (kind.update_critic, batch), (kind.update_actor, batch[:1])]


def get_networks(agent):
    return torch.nn.ModuleDict({name: x for name, x in vars(agent).items() if isinstance(x, torch.nn.Module)})


def perturb_parameters(network):
    """A fresh target network equals the online one, which would hide a mix-up between them."""
    with torch.no_grad():
        for p in network.parameters():
            p += torch.randn_like(p) * (p.std() if p.numel() > 1 else 0.1)


def step_optimizer(optimizer, loss, max_grad_norm=0):
    optimizer.zero_grad()
    loss.backward()
    if max_grad_norm:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_grad_norm)
    optimizer.step()


def load_saved_state(directory, name="checkpoint.pt"):
    return torch.load(Path(directory) / name, weights_only=True)["state"]


def train_agent(script, args):
    """Train, and load the networks of model.pt into a new agent."""
    directory = script.train(args)
    agent, state = make_agent(script, args), load_saved_state(directory, "model.pt")
    for name, network in get_networks(agent).items():
        network.load_state_dict(state[name])
    return directory, agent


@contextmanager
def hook_actions(script, hook):
    """Call hook(index, env) before each action. Index 0 is the training environment, and later ones evaluate."""
    make_env, envs = script.make_env, []

    def make_hooked_env(*arguments):
        env, index = make_env(*arguments), len(envs)
        envs.append(env)
        return gym.wrappers.TransformAction(env, lambda action: (hook(index, env), action)[1], None)

    with (
        mock.patch.object(script, "make_env", make_hooked_env),
        mock.patch.object(script, "find_instance_conflict", return_value=None),  # It would create the first two.
    ):
        yield


def train_until_signal(script, args, step, number=signal.SIGTERM):
    """Train until a signal arrives in the middle of a step, and return the run directory."""
    add, before = script.ReplayBuffer.add, set(Path(args.runs_dir).glob("*__*"))
    checkpoint_path = Path(args.resume or "", "checkpoint.pt")
    steps = [migrate_checkpoint(torch.load(checkpoint_path), checkpoint_path.parent)["step"] if args.resume else 0]

    def add_and_signal(*arguments):
        steps[0] += args.num_envs
        if 0 <= steps[0] - step < args.num_envs:
            os.kill(os.getpid(), number)
        add(*arguments)

    with mock.patch.object(script.ReplayBuffer, "add", add_and_signal), pytest.raises(SystemExit) as stop:
        script.train(args)
    assert stop.value.code == 128 + number
    return Path(args.resume) if args.resume else (set(Path(args.runs_dir).glob("*__*")) - before).pop()


def resume(script, directory, *argv):
    return script.train(script.parse_args(["--resume", str(directory), *map(str, argv)]))


def evaluate(script, directory, *argv):
    return script.evaluate_run(script.parse_args(["--evaluate", str(directory), *map(str, argv)]))


def read_json(directory, name="config.json"):
    return json.loads(next(Path(directory).glob(name)).read_text())


def read_scalars(directory):
    """Every logged point but the speed, which no two runs share."""
    events = EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()
    tags = set(events.Tags()["scalars"]) - {"charts/SPS"}
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


def read_weights(directory, name="model.pt"):
    leaves = torch.utils._pytree.tree_leaves(load_saved_state(directory, name))
    return b"".join(leaf.numpy().tobytes() for leaf in leaves if isinstance(leaf, torch.Tensor))


def assert_same_run(one, other):
    assert read_scalars(one) == read_scalars(other)
    same_weights = read_weights(one) == read_weights(other)  # Named, so that pytest does not diff megabytes.
    assert same_weights
    same_best_weights = read_weights(one, "best_model.pt") == read_weights(other, "best_model.pt")
    assert same_best_weights


def hash_files(directory):
    """A digest of each file, so that a failure names the file and does not print it."""
    files = (path for path in Path(directory).rglob("[!.]*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
