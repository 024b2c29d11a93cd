"""SAC for bounded continuous actions: twin critics, a stochastic actor, and an entropy bonus with a learned weight.

    a'          ~ pi(. | s')                                  a Gaussian squashed by tanh
    y           = r + gamma * (min_i Q_target_i(s', a') - alpha * log pi(a' | s'))      (y = r if terminated)
    critic loss = sum_i mean (Q_i(s, a) - y)^2
    actor loss  = mean (alpha * log pi(a | s) - min_i Q_i(s, a)), with a ~ pi(. | s)
    alpha loss  = alpha * (entropy - target entropy)          Haarnoja et al. 2018, arXiv:1812.05905

Some defaults, such as the batch size and the warm-up, are not the paper's: docs/algorithms.md has both.
Example: python sac_continuous.py --env-id InvertedPendulum-v5 --total-timesteps 3e4 --eval-frequency 2500

Helpers such as ResumableEnvs, compile_method and Run are below the divider. Training needs only this file.
"""

import ast
import copy
import hashlib
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import field, replace
from importlib import import_module
from importlib.util import find_spec
from itertools import count, pairwise
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any, Literal

import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium.spaces import Box, flatdim, flatten
from gymnasium.utils.env_checker import data_equivalence
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "SAC"
Fraction = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(gt=0, le=2**16)]
Sizes = Annotated[tuple[Size, ...], Field(min_length=1)]
Metrics = dict[str, Any]  # TensorBoard tag -> value


@dataclass(config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    """Train SAC. Step counts are summed over environments."""

    env_id: str = "HalfCheetah-v5"  # Gymnasium id, or module:Env-v0 for a custom environment
    total_timesteps: PositiveInt = 1_000_000  # environment steps to train for
    num_envs: Size = 1  # environments stepped together
    num_critics: Size = 2  # the target takes the minimum over this many critics
    alpha: PositiveFloat = 1.0  # temperature, the weight of the entropy bonus; with --autotune, its initial value
    autotune: bool = True  # learn the temperature, so that the entropy approaches its target
    target_entropy_scale: PositiveFloat = 1.0  # the target entropy is minus this times the action dimension
    policy_frequency: PositiveInt = 1  # critic updates per actor and target update
    learning_rate: PositiveFloat = 1e-3  # Adam step size
    actor_learning_rate: PositiveFloat | None = None  # overrides --learning-rate for the actor
    critic_learning_rate: PositiveFloat | None = None  # overrides --learning-rate for the critic
    gamma: Fraction = 0.99  # discount factor
    tau: Annotated[Fraction, Field(gt=0)] = 0.01  # Polyak averaging coefficient; 1 copies the online network
    batch_size: Size = 256  # transitions per update
    buffer_size: PositiveInt = 1_000_000  # replay capacity in transitions
    learning_starts: NonNegativeInt | None = None  # random warm-up steps; None: a sixth of the run, up to 25,000
    updates_per_step: PositiveInt = 1  # critic updates per environment step
    actor_hidden_sizes: Sizes = (256, 256)  # hidden layer widths of the actor
    critic_hidden_sizes: Sizes = (256, 256)  # hidden layer widths of a critic
    layer_norm: bool = False  # apply LayerNorm to each hidden layer of a critic
    scale_images: bool = True  # divide uint8 image observations by 255

    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON object passed to gym.make
    exp_name: str = Path(__file__).stem  # experiment name in run directories, plots and W&B
    seed: NonNegativeInt = 1  # random seed
    runs_dir: Path = Path("runs")  # parent of the run directories
    eval_frequency: NonNegativeInt = 10_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: PositiveInt = 10  # episodes per evaluation
    checkpoint_frequency: NonNegativeInt = 20_000  # steps between checkpoints; 0: only at the start and when stopped
    keep_checkpoint: bool = False  # keep the last checkpoint, so that the finished run can be extended
    resume: Path | None = None  # continue this run directory with its stored arguments
    init_from: Path | None = None  # fine-tune: start a new run from this run directory's model, or this model file
    evaluate: Path | None = None  # evaluate this run directory's model, or this model file, instead of training
    save_model: bool = True  # save model.pt and best_model.pt at evaluations
    capture_video: bool = False  # record one episode at evaluations 1, 2, 4, 8... and at the end
    render: bool = False  # show evaluations in a window
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "offpolicy"  # W&B project
    wandb_entity: str | None = None  # W&B team or user
    cuda: bool = True  # use a CUDA GPU if there is one
    torch_deterministic: bool = True  # use only deterministic cuDNN kernels
    threads: PositiveInt = 1  # PyTorch CPU threads
    compile: bool = True  # compile the update; --no-compile runs the same code eagerly, for a debugger
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of hidden layers; auto: TF32 on a GPU, bf16 where faster


def make_env(args: Args, render_mode: str | None = None) -> gym.Env:
    """Create one environment with flat float32 observations, and actions in [-1, 1]."""
    env: gym.Env = RecordRawReturn(make_base_env(args, render_mode))
    box = env.action_space
    if not (isinstance(box, Box) and np.issubdtype(box.dtype, np.floating) and box.is_bounded()):
        raise gym.error.Error(f"action_space {box} is not a bounded float Box. For Discrete, use dqn_lunar.py.")
    center, half_range = box.low / 2 + box.high / 2, box.high / 2 - box.low / 2

    def rescale_action(action: np.ndarray) -> np.ndarray:
        return (center + half_range * action.reshape(box.shape)).clip(box.low, box.high).astype(box.dtype)

    env = gym.wrappers.TransformAction(env, rescale_action, Box(-1, 1, (flatdim(box),)))
    space = env.observation_space
    try:
        flat_space = Box(-np.inf, np.inf, (flatdim(space),))
    except (NotImplementedError, ValueError):
        raise gym.error.Error(f"cannot flatten observation_space {space}. Wrap it to have a fixed size.") from None
    is_image = isinstance(space, Box) and space.dtype == np.uint8 and len(space.shape) > 1
    if is_image:
        warnings.warn("This script has no CNN, so it flattens images. dqn_atari.py has one.", stacklevel=1)
    scale = 255 if is_image and args.scale_images else 1
    # The division copies, which matters because some environments reuse their observation array.
    env = gym.wrappers.TransformObservation(env, lambda obs: np.float32(flatten(space, obs)) / scale, flat_space)
    return env


class MLP(nn.Module):
    """Concatenated inputs -> hidden layers, optionally in bf16 -> linear output in fp32."""

    def __init__(self, args: Args, sizes: list[int], layer_norm: bool = False) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for input_size, output_size in pairwise(sizes[:-1]):
            self.body.append(nn.Linear(input_size, output_size))
            if layer_norm:
                self.body.append(nn.LayerNorm(output_size))
            self.body.append(nn.ReLU())
        self.head = nn.Linear(sizes[-2], sizes[-1])
        self.use_bf16 = should_use_bf16(args, self.body)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.head(forward_with_autocast(self.body, torch.cat(inputs, dim=1), self.use_bf16))


def sample_squashed_gaussian(actor_output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Map standard normal noise to an action in [-1, 1] and its log-probability, (B, 1), differentiably."""
    mean, log_std = actor_output.chunk(2, dim=1)
    log_std = log_std.clamp(-20, 2)
    u = mean + log_std.exp() * noise
    gaussian_log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_jacobian = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)^2), in a form that cannot overflow
    return u.tanh(), (gaussian_log_prob - log_jacobian).sum(dim=1, keepdim=True)


class Adam:
    """Adam (arXiv:1412.6980), written out so that the loss, gradient and step compile into one graph."""

    def __init__(self, network: nn.Module, learning_rate: float) -> None:
        self.params = [param for param in network.parameters() if param.requires_grad]
        self.lr = self.params[0].new_tensor(learning_rate)  # Schedule it with lr.fill_(value).
        # A CUDA graph may mutate only parameters, so the optimizer state is wrapped in nn.Parameter.
        self.step_count = nn.Parameter(torch.zeros_like(self.lr))
        self.exp_avgs = [nn.Parameter(torch.zeros_like(param)) for param in self.params]
        self.exp_avg_sqs = [nn.Parameter(torch.zeros_like(param)) for param in self.params]

    def minimize(self, loss: Tensor) -> None:
        grads = torch.autograd.grad(loss, self.params, materialize_grads=True)
        with torch.no_grad():
            self.step_count.add_(1)
            # Bias correction. Stacking keeps the compiler from recomputing both powers for every weight.
            step_size, scale = torch.stack([self.lr / (1 - 0.9**self.step_count), 1 / (1 - 0.999**self.step_count)])
            for param, grad, avg, avg_sq in zip(self.params, grads, self.exp_avgs, self.exp_avg_sqs, strict=True):
                avg.lerp_(grad, 1 - 0.9)
                avg_sq.lerp_(grad.square(), 1 - 0.999)
                param.sub_(step_size * avg / ((scale * avg_sq).sqrt() + 1e-8))


class ReplayBuffer:
    """A circular buffer of rows [obs, action, reward, discount, next_obs], so that a batch is one gather."""

    def __init__(self, args: Args, obs_space: gym.Space, action_space: gym.Space, device: torch.device) -> None:
        self.args, self.insert_count = args, 0
        self.capacity = math.ceil(args.buffer_size / args.num_envs) * args.num_envs
        self.rng = np.random.default_rng([args.seed, 1])
        self.widths = [flatdim(obs_space), flatdim(action_space), 1, 1, flatdim(obs_space)]
        self.rows = allocate_storage((self.capacity, sum(self.widths)), np.float32, device)

    def add(self, *columns: np.ndarray) -> None:
        """Store one transition per environment."""
        rows, start = np.column_stack(columns).astype(np.float32), self.insert_count % self.capacity
        self.rows[start : start + len(rows)] = to_tensor(rows, self.rows.device)
        self.insert_count += len(rows)

    def sample(self) -> tuple[Tensor, ...]:
        indices = self.rng.integers(min(self.insert_count, self.capacity), size=self.args.batch_size)
        return self.rows.index_select(0, to_tensor(indices, self.rows.device)).split_with_sizes(self.widths, dim=1)


class Agent:
    """Networks, optimizers and update rules. Every attribute is saved in checkpoints."""

    def __init__(self, args: Args, obs_space: gym.Space, action_space: gym.Space, device: torch.device) -> None:
        self.args, self.device = args, device
        self.rng = np.random.default_rng([args.seed, 0])
        obs_size, action_size = flatdim(obs_space), flatdim(action_space)
        self.actor = MLP(args, [obs_size, *args.actor_hidden_sizes, 2 * action_size]).to(device).eval()  # mean, log std
        critic_sizes = [obs_size + action_size, *args.critic_hidden_sizes, 1]
        critics = [MLP(args, critic_sizes, args.layer_norm) for _ in range(args.num_critics)]
        self.critics = nn.ModuleList(critics).to(device).eval()
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer = Adam(self.actor, args.actor_learning_rate or args.learning_rate)
        self.critic_optimizer = Adam(self.critics, args.critic_learning_rate or args.learning_rate)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha), device=device))
        self.alpha_optimizer = Adam(nn.ParameterList([self.log_alpha]), args.learning_rate)

    def predict(self, obs: Tensor) -> Tensor:
        """Return the deterministic policy's actions, (B, action_size)."""
        return self.actor(obs).chunk(2, dim=1)[0].tanh()

    @torch.inference_mode()
    def select_actions(self, obs: np.ndarray, stochastic: bool = False) -> np.ndarray:
        if not stochastic:
            return self.predict(to_tensor(obs, self.device)).cpu().numpy()
        actor_output = self.actor(to_tensor(obs, self.device)).cpu()
        noise = self.rng.standard_normal((len(obs), actor_output.shape[1] // 2), np.float32)
        return sample_squashed_gaussian(actor_output, torch.from_numpy(noise))[0].numpy()

    @torch.inference_mode()
    def predict_values(self, observations: np.ndarray, rng: np.random.Generator) -> tuple[list[float], list[float]]:
        """Return Q of the deterministic action, and a one-sample estimate of the soft state value, for each row."""
        obs = to_tensor(observations, self.device)
        q = self.critics[0](obs, greedy_action := self.predict(obs))
        noise = to_tensor(rng.standard_normal(greedy_action.shape, np.float32), self.device)
        action, log_prob = sample_squashed_gaussian(self.actor(obs), noise)
        soft_value = self.critics[0](obs, action) - self.log_alpha.exp() * log_prob
        return q.flatten().tolist(), soft_value.flatten().tolist()

    def update_critic(self, obs: Tensor, action: Tensor, reward: Tensor, discount: Tensor, next_obs: Tensor) -> Metrics:
        """Take one gradient step. Every returned metric is logged."""
        with torch.no_grad():
            next_action, next_log_prob = sample_squashed_gaussian(self.actor(next_obs), torch.randn_like(action))
            # Clipped double Q-learning: the minimum counters overestimation.
            next_q = torch.stack([critic(next_obs, next_action) for critic in self.target_critics]).amin(dim=0)
            target = reward + discount * (next_q - self.log_alpha.exp() * next_log_prob)  # (B, 1)
        q_values = [forward_in_train_mode(critic, obs, action) for critic in self.critics]  # each (B, 1)
        losses = [F.mse_loss(q, target) for q in q_values]
        loss = torch.stack(losses).sum()
        self.critic_optimizer.minimize(loss)
        metrics = {"losses/qf_loss": loss.detach()}
        for i, (q, q_loss) in enumerate(zip(q_values, losses, strict=True), start=1):
            metrics |= {f"losses/qf{i}_values": q.detach().mean(), f"losses/qf{i}_loss": q_loss.detach()}
        return metrics

    def update_actor(self, obs: Tensor) -> Metrics:
        """Take one gradient step on the actor and on the temperature, then update the target networks."""
        actor_output = forward_in_train_mode(self.actor, obs)
        action, log_prob = sample_squashed_gaussian(actor_output, torch.randn_like(actor_output.chunk(2, dim=1)[0]))
        q = torch.stack([critic(obs, action) for critic in self.critics]).amin(dim=0)
        alpha, entropy = self.log_alpha.detach().exp(), -log_prob.detach().mean()
        loss = (alpha * log_prob - q).mean()
        self.actor_optimizer.minimize(loss)
        if self.args.autotune:  # alpha increases while the entropy is below its target.
            target_entropy = -self.args.target_entropy_scale * action.shape[1]
            self.alpha_optimizer.minimize(self.log_alpha.exp() * (entropy - target_entropy))
        soft_update(self.target_critics, self.critics, self.args.tau)
        return {"losses/actor_loss": loss.detach(), "losses/alpha": alpha, "losses/entropy": entropy}


def evaluate(args: Args, agent: Agent, env: gym.Env, rng: np.random.Generator) -> tuple[list[dict], float]:
    """Run episodes without noise. Return their final infos, and the mean error of Q."""
    final_infos, q_errors = [], []
    for _ in range(args.eval_episodes):
        obs, info = env.reset(seed=int(rng.integers(2**31)))
        observations, rewards = [obs], []
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, info = env.step(agent.select_actions(obs[None])[0])
            observations.append(obs)
            rewards.append(float(reward))
        final_infos.append(info)
        # Q is the stochastic policy's, so its error is the discounted sum of the soft Bellman residuals.
        values, soft_values = agent.predict_values(np.stack(observations), rng.spawn(1)[0])
        next_values = [*soft_values[1:-1], 0.0 if terminated else soft_values[-1]]  # Bootstrap at a time limit.
        q_error = 0.0
        for value, reward, next_value in reversed(list(zip(values[:-1], rewards, next_values, strict=True))):
            q_error = value - (reward + args.gamma * next_value) + args.gamma * q_error
            q_errors.append(q_error)
    return final_infos, float(np.mean(q_errors))


def train(args: Args) -> Path:
    """Train an agent and return its run directory."""
    args = replace(args)  # Validates again, in case the caller assigned to a field.
    device = configure_torch(args)
    envs = ResumableEnvs(args)
    spaces = envs.single_observation_space, envs.single_action_space
    agent, buffer = Agent(args, *spaces, device), ReplayBuffer(args, *spaces, device)
    update_critic = compile_method(args, Agent.update_critic, device)
    update_actor = compile_method(args, Agent.update_actor, device)

    def get_checkpoint_state() -> dict[str, Any]:
        """Add your own objects here, such as a scheduler. Store plain numbers on the agent."""
        return {"envs": envs, "agent": agent, "buffer": buffer}

    with Run(args, get_checkpoint_state) as run:
        step = run.start()
        if args.learning_starts is None:
            args.learning_starts = min(25_000, run.planned_steps // 6)
        while step < args.total_timesteps:
            # Act.
            with run.checkpoint_on_error(step):
                obs = envs.obs
                if step < args.learning_starts and not args.init_from:
                    actions = agent.rng.uniform(-1, 1, (args.num_envs, flatdim(spaces[1]))).astype(np.float32)
                else:
                    actions = agent.select_actions(obs, stochastic=True)
                next_obs, rewards, terminated, truncated, infos = envs.step(actions)
            step += args.num_envs

            # Store. The discount is 0 only if terminated: a truncated episode still bootstraps from next_obs.
            buffer.add(obs, actions, rewards, args.gamma * ~terminated, next_obs)
            run.log_episodes(step, terminated | truncated, infos)

            # Learn.
            last_update = (step - args.learning_starts) * args.updates_per_step
            first_update = max(1, last_update - args.num_envs * args.updates_per_step + 1)  # numbered from 1
            for update in range(first_update, last_update + 1):
                batch = buffer.sample()
                run.report(update_critic(agent, *batch))
                if update % args.policy_frequency == 0:
                    run.report(update_actor(agent, batch[0]))

            # Log, evaluate and save.
            if run.is_due(step, run.log_frequency):
                run.flush_metrics(step)
            if run.is_due(step, args.eval_frequency):
                run.evaluate(step)
            if run.is_due(step, args.checkpoint_frequency) or run.stop_signal:
                run.save_checkpoint(step)  # After Ctrl-C, SIGTERM or SIGHUP, this also exits.
        run.finish(step)
    return run.directory


# ======== The algorithm ends here. Helpers, logging, saving and the command line: identical in every script. ========

FORMAT_VERSION = 3  # of config.json, checkpoint.pt and model.pt
SCRIPT_PATH, SOURCE = Path(__file__).resolve(), Path(__file__).read_bytes()
# Flags that do not define the experiment: --resume may change them, and W&B groups ignore them.
RUNTIME_FLAGS = {"cuda", "torch_deterministic", "threads", "env_threads", "compile", "runs_dir", "resume", "evaluate"}
RUNTIME_FLAGS |= {"track", "wandb_project_name", "wandb_entity", "capture_video", "render"}
RUNTIME_FLAGS |= {"save_model", "checkpoint_frequency", "keep_checkpoint"}
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class DivergenceError(gym.error.Error):
    """A value is NaN or infinite, so the last checkpoint must not be overwritten."""


def check_finite(name: str, value: Any) -> Any:
    if not (math.isfinite(value) if isinstance(value, float) else np.isfinite(value).all()):
        raise DivergenceError(f"{name} is {value}. Check the environment's output, or lower --learning-rate.")
    return value


def call_tool(name: str, *arguments: Any) -> Any:
    """Call a function of offpolicy_tools, which reads saved runs and records video."""
    if not find_spec("offpolicy_tools"):
        raise gym.error.Error("loading a run or rendering requires offpolicy_tools: pip install PATH_TO_CHECKOUT")
    return getattr(import_module("offpolicy_tools"), name)(sys.modules[__name__], *arguments)


def configure_torch(args: Args) -> torch.device:
    """Seed and configure PyTorch, and return the training device."""
    use_cuda = args.cuda and torch.cuda.is_available()
    np.empty(30_000_000, np.uint8)  # Freeing it raises glibc's mmap threshold, which avoids page faults per batch.
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = use_cuda and args.precision != "fp32"
    if args.compile:
        torch.compiler.reset()
        dynamo: Any = torch._dynamo
        dynamo.config.trace_autograd_ops = True  # Includes torch.autograd.grad in the graph.
        dynamo.config.skip_nnmodule_hook_guards = False  # A hook added later triggers a recompilation.
        notice = "Compiling: up to a minute, or seconds once cached."  # Recording a CUDA graph is another trigger.
        dynamo.on_compile_start(lambda event: event.callback_trigger.name == "DYNAMO" and tqdm.write(notice))
        if sys.platform != "win32":  # The C++ compiler inherits this mask, so Ctrl-C does not abort the build.
            dynamo.on_compile_start(lambda _: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS))
            dynamo.on_compile_end(lambda _: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS))
    return torch.device("cuda" if use_cuda else "cpu")


def compile_method(args: Args, method: Callable, device: torch.device) -> Callable:
    """Compile an Agent method to C++ or a CUDA graph. It is recompiled if a layer or number that it reads changes."""
    use_cuda = device.type == "cuda"
    options: Any = {"triton.cudagraphs": True, "deterministic": True} if use_cuda else {"cpp_wrapper": True}
    options.update(fallback_random=True, size_asserts=False, compile_threads=1)  # fallback_random keeps eager's RNG.
    # These functions have no hidden state. Unless they are marked, the gradient is traced again at every start.
    pure = "torch.autograd.grad", "torch.amp.autocast_mode._enter_autocast", "torch.amp.autocast_mode._exit_autocast"
    options.update(unsafe_marked_cacheable_functions=dict.fromkeys(pure, ""))
    function = torch.compile(method, fullgraph=True, dynamic=False, options=options) if args.compile else method

    def call(agent: Agent, *inputs: Any) -> Any:
        nonlocal function
        tensors = [to_tensor(value, device) for value in inputs]  # A Python number would be a graph constant.
        try:
            outputs = function(agent, *tensors)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            cause = re.findall(r".*error: .*", str(error)) or str(error).strip().splitlines()
            tqdm.write(f"Cannot compile {method.__name__} as one graph, so it runs eagerly: {cause[0]}")
            function = method  # Compilation failed before any of the method ran.
            outputs = method(agent, *tensors)
        return tree_map_only(Tensor, Tensor.clone, outputs) if use_cuda else outputs  # A CUDA graph reuses its outputs.

    return call


def to_tensor(value: Any, device: torch.device) -> Tensor:
    return torch.as_tensor(value).to(device, non_blocking=device.type == "cuda")  # Does not synchronize the GPU.


def allocate_storage(shape: tuple[int, ...], dtype: type, device: torch.device) -> Tensor:
    """Return zeros on device if they fit there, and otherwise in host memory, whose pages are allocated on use."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count > 0.9 * psutil.virtual_memory().total:  # Even from a GPU, a checkpoint passes through RAM.
        raise gym.error.Error(f"replay requires {byte_count / 1e9:,.1f} GB, which exceeds RAM. Reduce --buffer-size.")
    zeros = torch.from_numpy(np.zeros(shape, dtype))
    use_host = device.type == "cpu" or (device.type == "cuda" and byte_count > 0.7 * torch.cuda.mem_get_info()[0])
    return zeros if use_host else torch.zeros_like(zeros, device=device)


def should_use_bf16(args: Args, layers: nn.Module) -> bool:
    is_supported = not (args.cuda and torch.cuda.is_available()) and torch.cpu._is_avx512_bf16_supported()
    is_large = args.batch_size * max(param.numel() for param in layers.parameters()) >= 2**22
    return args.precision == "bf16" or (args.precision == "auto" and is_supported and is_large)


def forward_with_autocast(layers: nn.Module, x: Tensor, use_bf16: bool) -> Tensor:
    """Weights and outputs stay in fp32. For one row, casting the weights would cost more than it saves."""
    if not (use_bf16 and x.shape[0] > 1):
        return layers(x)
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        return layers(x).float()


def forward_in_train_mode(network: nn.Module, *inputs: Tensor) -> Any:
    """Networks are kept in eval mode, so that Dropout and BatchNorm train only in the pass that is differentiated."""
    output = network.train()(*inputs)
    network.eval()
    return output


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """target = (1 - tau) * target + tau * online. Buffers, such as BatchNorm's statistics, are copied."""
    for target_param, param in zip(target.parameters(), online.parameters(), strict=True):
        target_param.lerp_(param, tau)
    for target_buffer, buffer in zip(target.buffers(), online.buffers(), strict=True):
        target_buffer.copy_(buffer)


def parse_env_id(args: Args) -> tuple[str, str]:
    """Import the module of module:Env-v0, and return its name and the registered id. A retired id is upgraded."""
    module_name, _, env_id = args.env_id.strip().rpartition(":")
    if module_name := module_name.removesuffix(".py").strip("./").replace("/", "."):
        # Prepend the working directory for this import. Afterwards it is last, so that it shadows no library.
        sys.path[:] = ["", *sys.path, *([] if "" in sys.path else [""])]
        try:
            import_module(module_name)
        except ModuleNotFoundError as error:  # If the module itself lacks an import, the traceback is useful.
            is_missing = f"{module_name}.".startswith(f"{error.name}.")
            raise gym.error.Error(f"--env-id {args.env_id}: {error}") if is_missing else error from None
        finally:
            sys.path.remove("")
    namespace, name, version = gym.envs.registration.parse_env_id(env_id)
    latest = gym.envs.registration.find_highest_version(namespace, name)
    is_retired = env_id not in gym.registry or "_raise_" in str(gym.spec(env_id).entry_point)  # as MuJoCo's v2 does
    if is_retired and latest is not None and (version or 0) <= latest:
        env_id = gym.envs.registration.get_env_id(namespace, name, latest)
    return module_name, env_id


def make_base_env(args: Args, render_mode: str | None, **kwargs: Any) -> gym.Env:
    """Call gym.make with --env-id and --env-kwargs."""
    spec = gym.spec(parse_env_id(args)[1])
    if "mujoco" in str(spec.entry_point):  # By default, every gym.make writes a deprecation to MUJOCO_LOG.TXT.
        import_module("mujoco").set_mju_user_warning(lambda text: None if "deprecated" in text else print(text))
    if "box2d" in str(spec.entry_point) and not find_spec("Box2D"):
        command = "pip install swig setuptools && pip install --no-build-isolation box2d-py"
        raise gym.error.Error(f"{spec.id} requires Box2D. With g++ installed, run: {command}")
    try:
        return gym.make(spec, **(kwargs | args.env_kwargs | ({"render_mode": render_mode} if render_mode else {})))
    except TypeError as error:  # A wrong key in --env-kwargs needs no traceback.
        raise gym.error.Error(error) if "argument" in str(error) else error from None


def collect_source_files(args: Args) -> dict[str, bytes]:
    """Return this script, the user's modules that register or define the environment, and their local imports."""
    module_name, env_id = parse_env_id(args)
    entry_point = gym.spec(env_id).entry_point
    entry_module = entry_point.partition(":")[0] if isinstance(entry_point, str) else entry_point.__module__
    files = {"script.py": SOURCE}
    for name in filter(None, [module_name, entry_module]):
        paths = [Path(getattr(import_module(name), "__file__", None) or SCRIPT_PATH).resolve()]
        root = paths[0].parents[name.count(".") + (paths[0].stem == "__init__")]
        has_metadata = any(root.glob(f"{name.partition('.')[0]}-*.dist-info"))  # as after pip install --target
        is_library = has_metadata or root.name.endswith("-packages") or name in sys.stdlib_module_names
        if paths == [SCRIPT_PATH] or (is_library and name != module_name):
            continue
        for path in paths:  # paths grows as imports are found.
            files[f"environment/{path.relative_to(root).as_posix()}"] = path.read_bytes()
            imports = re.findall(r"(?m)^\s*(?:from|import) ([\w.]+)", "" if is_library else path.read_text("latin1"))
            for package, *submodules in (dotted_name.split(".") for dotted_name in [name, *imports]):
                is_package = package and (root / package / "__init__.py").exists()
                pattern = f"{package}/**/*.py" if is_package else f"{Path(package, *submodules).as_posix()}.py"
                paths += sorted(set(root.glob(pattern)) - set(paths))
    return files


def get_wrappers(env: gym.Env) -> dict[str, Any]:
    """Return env's wrappers, innermost first, named "TimeLimit 0", "TimeLimit 1" and so on."""
    if not isinstance(env, gym.Wrapper):
        return {}
    inner = get_wrappers(env.env)
    return inner | {f"{type(env).__name__} {sum(type(other) is type(env) for other in inner.values())}": env}


def get_wrapper_state(env: gym.Env) -> dict[str, Any]:
    """Return a copy of the wrappers' numeric attributes, such as NormalizeObservation's running mean."""
    types = int | float | np.generic | np.ndarray | Tensor | nn.Module | gym.wrappers.utils.RunningMeanStd
    state = {}
    for name, wrapper in get_wrappers(env).items():
        state[name] = {key: x for key, x in vars(wrapper).items() if isinstance(x, types) and type(x) is not bool}
    return copy.deepcopy(state)


class RecordRawReturn(gym.Wrapper):
    """Adds info["raw_return"], the return that is logged. Wrappers outside this one affect only the learner."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if normalizer := get_wrappers(env).get("NormalizeReward 0"):  # The raw reward is inside it.
            normalizer.env = RecordRawReturn(normalizer.env)

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        if (shape := self.observation_space.shape) and np.size(obs) != math.prod(shape):
            raise gym.error.Error(f"an observation has shape {np.shape(obs)}, but observation_space has {shape}.")
        self.raw_return = 0.0
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = check_finite("the reward", np.asarray(reward, float).item())
        self.raw_return += reward
        return (
            obs,
            reward,
            terminated,
            truncated,
            {"raw_return": self.raw_return} | info,
        )  # An inner value has priority.


def make_eval_env(args: Args, wrapper_state: dict[str, Any], render_mode: str | None = None) -> gym.Env:
    """Create an environment whose wrappers' statistics are frozen at wrapper_state, and whose episodes end."""
    env = make_env(args, render_mode)
    for name, wrapper in (wrappers := get_wrappers(env)).items():
        vars(wrapper).update(copy.deepcopy(wrapper_state.get(name, {})))
        wrapper.update_running_mean = False
    return env if wrappers.keys() & {"TimeLimit 0", "AtariPreprocessing 0"} else gym.wrappers.TimeLimit(env, 10_000)


def find_instance_conflict(args: Args) -> str | None:
    """Return why two instances of the environment may not be independent, or None if they are."""

    def step_seeded(env: gym.Env, action: Any) -> tuple:
        random.seed(0)
        np.random.seed(0)
        return env.reset(seed=0)[:1] if action is None else env.step(action)[:4]

    with make_env(args) as first:
        first.action_space.seed(0)
        try:
            with make_env(args) as second:
                for action in [None, *(first.action_space.sample() for _ in range(10))]:
                    if not data_equivalence(result := step_seeded(first, action), step_seeded(second, action)):
                        return "two instances differ on equal seeds and actions: they share state, or ignore the seed"
                    if any(result[2:]):
                        break
        except Exception as error:  # Some simulators allow only one instance.
            return f"running two instances raised {error!r}"
    return None


class ResumableEnvs(gym.vector.VectorWrapper):
    """Steps num_envs environments, and resets those that are done. obs is what the agent acts on next.

    Simulators cannot be pickled, so a checkpoint holds each one's last seed and the actions since, to be replayed.
    """

    def __init__(self, args: Args, min_steps_per_seed: int = 1) -> None:
        self.seed, self.min_steps_per_seed = args.seed, min_steps_per_seed
        self.instance_conflict = find_instance_conflict(args)
        if self.instance_conflict and args.num_envs > 1:
            raise gym.error.Error(f"{args.env_id} requires --num-envs 1, because {self.instance_conflict}.")
        self.envs: Any = [make_env(args) for _ in range(args.num_envs)]
        super().__init__(gym.vector.SyncVectorEnv([lambda e=env: e for env in self.envs], autoreset_mode="Disabled"))
        self.histories: dict[int, Any] = {}

    def restart_episodes(self, step: int) -> None:
        """Start a new episode in every environment, with seeds derived from step."""
        self.episode_step = np.zeros(self.num_envs, int)
        self.reset_envs(np.ones(self.num_envs, bool), {index: step + index for index in range(self.num_envs)})

    def reset_envs(self, mask: np.ndarray, seed_keys: dict[int, int]) -> None:
        """Reset the environments in mask. seed_keys maps an index to a number that is unique to its new seed."""
        seeds: list[Any] = [None] * self.num_envs
        histories = {}
        for index, key in seed_keys.items():
            seeds[index] = int(np.random.default_rng([self.seed, 2, key]).integers(2**31, 2**32))  # above evaluation's
            random.seed(seeds[index])  # Some environments sample from these two global generators.
            np.random.seed(seeds[index])
            if type(simulator := self.envs[index].unwrapped).__name__ in ("BipedalWalker", "CarRacing"):
                simulator._destroy()  # Their Box2D world keeps state across resets.
                simulator.world = type(simulator.world)(simulator.world.gravity)
            histories[index] = {"seed_key": key, "wrappers": get_wrapper_state(self.envs[index]), "actions": []}
        self.obs = self.env.reset(seed=seeds, options={"reset_mask": mask})[0]
        self.histories = self.histories | histories

    def step(self, actions: Any) -> Any:
        """Return each transition's true next observation. If an environment raises, state_dict() is unchanged."""
        histories, actions = self.histories, np.array(check_finite("an action", actions), self.action_space.dtype)
        next_obs, rewards, terminated, truncated, infos = self.env.step(actions)
        check_finite("an observation", next_obs)
        if (done := terminated | truncated).any():
            seed_keys = {}
            for index in done.nonzero()[0].tolist():
                if (steps_since_seed := len(histories[index]["actions"]) + 1) >= self.min_steps_per_seed:
                    seed_keys[index] = histories[index]["seed_key"] + steps_since_seed * self.num_envs
            self.reset_envs(done, seed_keys)
        else:
            self.obs = next_obs
        for index, action in enumerate(actions):  # A reseeded environment has a new history, which stays empty.
            histories[index]["actions"].append(action)
        infos["episode_length"] = self.episode_step + 1
        self.episode_step = infos["episode_length"] * ~done
        return next_obs, rewards, terminated, truncated, infos

    def state_dict(self) -> dict[str, Any]:
        histories = [history | {"actions": np.array(history["actions"])} for history in self.histories.values()]
        return {"histories": histories, "obs": self.obs, "episode_step": self.episode_step}


def is_primitive(value: Any) -> bool:
    if type(value) in (tuple, set):
        return all(map(is_primitive, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def serialize_state(value: Any, name: str = "state") -> Any:
    """Convert value to tensors and builtins, which torch.load accepts with weights_only=True."""
    if isinstance(value, nn.Module):
        check_finite(f"a weight of {name}", float(sum(param.sum().item() for param in value.parameters())))
    if getters := [getter for getter in ("state_dict", "get_state", "getstate") if hasattr(value, getter)]:
        return serialize_state(getattr(value, getters[0])(), name)
    if is_primitive(value) or isinstance(value, Tensor):
        return value.detach().cpu() if isinstance(value, Tensor) else value
    if isinstance(value, np.random.Generator):
        return serialize_state(value.bit_generator.state)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"ndarray": torch.from_numpy(np.asarray(value, order="C"))}
    if isinstance(value, tuple | MutableSequence):
        return (tuple if isinstance(value, tuple) else list)(serialize_state(item, name) for item in value)
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if fields is None or not all(map(is_primitive, fields)):
        raise gym.error.Error(f"cannot save {name}. Use modules, tensors, arrays, generators or builtin types.")
    fields = {key: x for key, x in fields.items() if not isinstance(x, Args | torch.device | gym.Space)}
    for key, table in fields.items() if isinstance(value, ReplayBuffer) else ():
        if isinstance(table, Tensor) and table.shape[:1] == (value.capacity,):
            # torch.save would write a slice's whole storage. The round trip through NumPy omits the unused rows.
            fields[key] = {"rows": torch.from_numpy(table[: value.insert_count].cpu().numpy())}
    return {key: serialize_state(item, f"{name}.{key}") for key, item in fields.items()}


def write_atomically(path: Path, content: dict[str, Any]) -> None:
    """Write JSON or tensors to a temporary file and rename it, so that a crash or a full disk corrupts nothing."""
    try:
        with path.with_suffix(".partial").open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=2).encode())
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
    except (OSError, RuntimeError) as error:  # torch.save wraps the OSError in a RuntimeError.
        path.with_suffix(".partial").unlink(missing_ok=True)
        raise gym.error.Error(f"cannot write {path}: {error.__context__ or error}") from error


def compute_hash(value: Any) -> str:
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()


def summarize_evaluation(final_infos: list[dict[str, Any]], q_bias: float) -> Metrics:
    returns = [info["raw_return"] for info in final_infos]
    metrics = {"mean_return": np.mean(returns), "std_return": np.std(returns), "q_bias": check_finite("Q", q_bias)}
    if any("is_success" in info for info in final_infos):
        metrics["success_rate"] = np.mean([bool(info.get("is_success")) for info in final_infos])
    return metrics


class Run(ExitStack):
    """A run directory: its config, TensorBoard and W&B logs, models, checkpoint and result."""

    def __init__(self, args: Args, get_checkpoint_state: Callable[[], dict[str, Any]]) -> None:
        super().__init__()
        self.args, self.initial_args, self.get_checkpoint_state = args, replace(args), get_checkpoint_state
        self.get_agent = lambda: get_checkpoint_state()["agent"]  # The loop may replace the agent.
        self.envs, self.device = get_checkpoint_state()["envs"], self.get_agent().device
        self.generators = {"python": random, "numpy": np.random, "torch": torch.default_generator}
        if self.device.type == "cuda":
            self.generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        self.elapsed_seconds, self.evaluated_step, self.stop_signal = 0.0, 0, 0
        self.returns: deque[float] = deque(maxlen=100)
        self.successes: deque[bool] = deque(maxlen=100)
        self.reported: Metrics = {}  # not yet logged
        self.latest_metrics: Metrics = {}  # the last logged value of each tag
        self.best_evaluation: dict[str, Any] = {}
        self.callback(self.envs.close)

    def start(self) -> int:
        """Create the run directory, or load it with --resume. Return the number of completed steps."""
        args = self.args
        if args.capture_video or args.render:
            call_tool("check_rendering", args)
        if args.track and not find_spec("wandb"):
            raise gym.error.Error("--track requires wandb: pip install wandb")
        torch.set_flush_denormal(True)  # Adam's averages decay to subnormal numbers, which are slow.
        self.callback(torch.set_flush_denormal, False)
        step = call_tool("resume_run", self) if args.resume else self.create_new_run()
        with suppress(ValueError):  # Only the main thread can handle signals.
            for number in STOP_SIGNALS:
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
                    self.callback(signal.signal, number, signal.signal(number, self.handle_signal))
        self.write_config(step)
        self.start_time = time.monotonic() - self.elapsed_seconds
        self.planned_steps = self.config["planned_steps"]  # An extended run keeps its original schedules.
        self.log_frequency = 100 if self.planned_steps <= 100_000 else 1_000
        self.writer = self.enter_context(SummaryWriter(self.directory, purge_step=step + 1))
        self.writer.add_text("hyperparameters", indent(json.dumps(self.config["args"], indent=0), "    "), step)
        self.wandb = self.open_wandb() if args.track else None
        print(f"Training on {self.device} in {self.config['precision']}, from step {step:,}, in {self.directory}")
        if self.envs.instance_conflict:
            print(f"Evaluating only at the end, because {self.envs.instance_conflict}.")
        self.progress_bar = self.enter_context(
            tqdm(initial=step, total=args.total_timesteps, unit="step", disable=None)
        )
        if self.is_due(step, args.eval_frequency) and step != self.evaluated_step:  # That evaluation was interrupted.
            self.evaluate(step)
        if step == 0 or step >= args.total_timesteps:
            self.save_checkpoint(step)
        return step

    def create_new_run(self) -> int:
        args, env_id = self.args, parse_env_id(self.args)[1]
        self.config: dict[str, Any] = {"format": FORMAT_VERSION, "run_id": os.urandom(16).hex(), "code": []}
        self.config.update(script=SCRIPT_PATH.name, script_hash=compute_hash(SOURCE), algorithm=ALGORITHM)
        self.config.update(env_id=env_id, planned_steps=args.total_timesteps)
        if not args.env_id.strip().endswith(env_id):
            print(f"{args.env_id} is not a current id: running {env_id}.")
        if args.init_from:
            call_tool("initialize_run", self)
        self.envs.restart_episodes(0)
        name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "-", f"{env_id}__{args.exp_name}__{args.seed}")
        try:
            args.runs_dir.expanduser().mkdir(parents=True, exist_ok=True)
            for timestamp in count(int(time.time())):
                with suppress(FileExistsError):  # An identical run started in the same second.
                    self.directory = args.runs_dir.expanduser() / f"{name}__{timestamp}"
                    self.directory.mkdir()
                    break
        except OSError as error:
            raise gym.error.Error(f"cannot create a run directory in --runs-dir {args.runs_dir}: {error}") from None
        self.enter_context(FileLock(self.directory / ".lock"))
        return 0

    def write_config(self, step: int) -> None:
        config, args, files = self.config, self.initial_args, collect_source_files(self.args)
        if not config["code"] or config["code"][-1]["hash"] != compute_hash(files):
            directory = self.directory / (f"code-{compute_hash(files)[:6]}" if config["code"] else "")
            for name, source in files.items():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(source)
            config["code"].append({"hash": compute_hash(files), "from_step": step})
        flags = vars(replace(args, resume=None))
        config["args"] = json.loads(json.dumps(flags, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))
        settings = {k: x for k, x in config["args"].items() if k not in RUNTIME_FLAGS | {"seed", "exp_name", "env_id"}}
        config["changed"] = {k: x for k, x in settings.items() if flags[k] != getattr(Args(), k)}
        name = re.sub(rf"(?:_|(?<!\d[eE])-)(seed|s)?_?0*{args.seed}$", "", args.exp_name)  # q2_dqn_1, but not lr_1e-1
        identity = json.dumps([name, settings, config["code"], config["planned_steps"]], sort_keys=True)
        config["group"] = f"{config['env_id']} {name}"[:110] + f" {compute_hash(identity)[:6]}"
        networks = nn.ModuleList(x for x in vars(self.get_agent()).values() if isinstance(x, nn.Module))
        use_bf16 = any(getattr(module, "use_bf16", False) for module in networks.modules())
        config["precision"] = "bf16" if use_bf16 else "tf32" if torch.backends.cuda.matmul.allow_tf32 else "fp32"
        libraries = sorted(sys.modules.keys() & {"torch", "gymnasium", "numpy", "ale_py", "mujoco", "Box2D"})
        config.update(device=str(self.device), versions={x.lower(): str(sys.modules[x].__version__) for x in libraries})
        write_atomically(self.directory / "config.json", config)

    def open_wandb(self) -> Any:
        wandb, config, directory = import_module("wandb"), self.config, self.directory.absolute()  # a slow import
        if not wandb.run:  # A W&B run that the caller opened stays open.
            options = {"id": config.get("wandb_id", config["run_id"]), "name": directory.name, "resume": "allow"}
            options.update(group=config["group"], config=config["args"], dir=directory)
            wandb.init(self.args.wandb_entity, self.args.wandb_project_name, **options)
            self.push(lambda error, *_: wandb.finish(exit_code=1 if error else 0))
            wandb.save(directory / "script.py", base_path=directory, policy="now", glob=False)
        config["wandb_id"] = wandb.run.id  # A W&B sweep assigns its own.
        write_atomically(directory / "config.json", config)
        wandb.define_metric("*", step_metric="global_step")
        return wandb

    def handle_signal(self, number: int, _frame: object) -> None:
        if number == self.stop_signal == signal.SIGINT:  # A second Ctrl-C exits without a checkpoint.
            raise KeyboardInterrupt
        self.stop_signal = number

    def is_due(self, step: int, frequency: int) -> bool:
        """Return whether the last vector step crossed a multiple of frequency, or ended the run."""
        return step >= self.args.total_timesteps or (frequency > 0 and step % frequency < self.envs.num_envs)

    def report(self, metrics: Metrics) -> None:
        """Keep the latest value of each metric, so that the GPU is synchronized only when they are logged."""
        self.reported.update(metrics)

    def log(self, step: int, metrics: Metrics) -> None:
        scalars = {tag: torch.as_tensor(x, dtype=torch.float64).mean().item() for tag, x in metrics.items()}
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, check_finite(f"{tag} at step {step}", value), step)
        self.latest_metrics.update(scalars)
        if self.wandb:
            self.wandb.log(scalars | {"global_step": step})

    def log_episodes(self, step: int, done: np.ndarray, infos: dict[str, Any]) -> None:
        for index in done.nonzero()[0]:
            self.returns.append(float(infos["raw_return"][index]))
            self.successes.append("is_success" in infos and bool(infos["is_success"][index]))
            mean_return = sum(self.returns) / len(self.returns)
            metrics = {"episodic_return": self.returns[-1], "episodic_length": infos["episode_length"][index]}
            metrics["mean_return_100"] = mean_return
            if len(self.returns) == 100:  # The mean of fewer episodes is too noisy to count as the best.
                previous_best = self.latest_metrics.get("charts/best_mean_return", -math.inf)
                metrics["best_mean_return"] = max(mean_return, previous_best)
            if "is_success" in infos or "charts/success_rate" in self.latest_metrics:
                metrics["success_rate"] = np.mean(self.successes)
            self.log(step, {f"charts/{name}": value for name, value in metrics.items()})
            self.progress_bar.set_postfix_str(f"return {mean_return:.1f}", refresh=False)

    def flush_metrics(self, step: int) -> None:
        seconds, bar = time.monotonic() - self.start_time, self.progress_bar
        total = bar.total = max(step, self.args.total_timesteps)  # The last vector step may exceed total_timesteps.
        self.log(step, self.reported | {"charts/SPS": step / seconds})
        self.reported = {}
        bar.update(step - bar.n)
        if bar.disable and self.is_due(step, 1_000 * max(1, total // 20_000)):  # A log file gets lines, not a bar.
            with self.checkpoint_on_error(step):  # stdout may be a closed pipe.
                meter = tqdm.format_meter(step, total, seconds, 0, unit="step", postfix=getattr(bar, "postfix", None))
                print(f"step {step:,}: {meter}", flush=True)

    def evaluate(self, step: int) -> None:
        """Save and evaluate the model, without affecting training."""
        args, agent, is_last = self.args, self.get_agent(), step >= self.args.total_timesteps
        wrapper_state = get_wrapper_state(self.envs.envs[0])
        self.save_model("model.pt", step, wrappers=wrapper_state)
        if self.envs.instance_conflict and not is_last:
            return
        if is_last:
            self.envs.close()

        def raise_if_stopped(action: Any) -> Any:
            if self.stop_signal:
                raise InterruptedError
            return action

        with self.checkpoint_on_error(step), ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
            seed = [args.seed, 3, step]  # 0, 1 and 2 seed the agent, replay and the training environments.
            with gym.wrappers.TransformAction(make_eval_env(args, wrapper_state), raise_if_stopped, None) as env:
                metrics = summarize_evaluation(*evaluate(args, agent, env, np.random.default_rng(seed)))
            if args.capture_video or args.render:
                call_tool("show_evaluation", self, step, wrapper_state, seed, raise_if_stopped)
        self.log(step, {f"eval/{name}": value for name, value in metrics.items()})
        self.evaluated_step = step
        if metrics["mean_return"] > self.best_evaluation.get("best_eval_return", -math.inf):
            self.best_evaluation = {"best_eval_return": float(metrics["mean_return"]), "best_eval_step": step}
            self.save_model("best_model.pt", step, wrappers=wrapper_state, evaluation=self.best_evaluation)

    def save_file(self, filename: str, step: int, **content: Any) -> None:
        header = {"format": FORMAT_VERSION, "run_id": self.config["run_id"], "step": step}
        write_atomically(self.directory / filename, header | serialize_state(content, filename))

    def save_model(self, filename: str, step: int, **content: Any) -> None:
        state = {k: x for k, x in vars(self.get_agent()).items() if not k.endswith("optimizer")}
        if self.args.save_model:  # With its config, the file can be loaded without the run directory.
            self.save_file(filename, step, state=state, config=self.config, **content)

    @contextmanager
    def checkpoint_on_error(self, step: int) -> Iterator[None]:
        """If the block raises, save a checkpoint at step. The block must not change the agent or replay."""
        generator = self.get_agent().rng.bit_generator
        generator_state = generator.state
        try:
            yield
        except Exception as error:
            if not isinstance(error, DivergenceError):
                generator.state = generator_state  # The resumed run selects the same actions again.
                self.save_checkpoint(step, has_failed=True)
                error.add_note(f"A checkpoint at step {step:,} was saved. To resume: --resume {self.directory}")
            raise

    def save_checkpoint(self, step: int, has_failed: bool = False) -> None:
        """Save everything that an exact resume requires. Then exit, if a signal has requested that."""
        is_stopping = has_failed or self.stop_signal
        self.writer.flush()
        self.elapsed_seconds = time.monotonic() - self.start_time
        if step < self.args.total_timesteps or self.args.keep_checkpoint or is_stopping:
            names = ["elapsed_seconds", "evaluated_step", "best_evaluation"]
            names += ["returns", "successes", "reported", "latest_metrics"]
            modified_args = {k: x for k, x in vars(self.args).items() if x != getattr(self.initial_args, k, None)}
            state = self.get_checkpoint_state() | {"generators": self.generators, "modified_args": modified_args}
            self.save_file("checkpoint.pt", step, state=state | {"logger_state": {k: vars(self)[k] for k in names}})
        if is_stopping:
            command = shlex.join([sys.executable, str(SCRIPT_PATH), "--resume", str(self.directory)])
            with suppress(OSError):  # The terminal may be closed.
                print(f"Stopped at step {step:,}. To resume: {command}", file=sys.stderr)
        if self.stop_signal:
            raise SystemExit(128 + self.stop_signal)

    def finish(self, step: int) -> None:
        tags = {"final_mean_return_100": "charts/mean_return_100", "best_mean_return": "charts/best_mean_return"}
        tags.update(final_eval_return="eval/mean_return", final_eval_std="eval/std_return", final_q_bias="eval/q_bias")
        result = {"steps": step, "seconds": round(time.monotonic() - self.start_time, 2)} | self.best_evaluation
        result.update({key: self.latest_metrics.get(tag) for key, tag in tags.items()})
        write_atomically(self.directory / "result.json", result)
        if not self.args.keep_checkpoint:
            (self.directory / "checkpoint.pt").unlink(missing_ok=True)
        if not any(tag.startswith("losses/") for tag in self.latest_metrics):
            print("The run ended before its first update: see --learning-starts.")
        print(f"Finished in {result['seconds']} s.")
        last, best = (self.directory / f"{x}model.pt" if self.args.save_model else "not saved" for x in ("", "best_"))
        print(f"Last model: return {result['final_eval_return']:.2f} +/- {result['final_eval_std']:.2f}, {last}")
        print(f"Best model: return {result['best_eval_return']:.2f} at step {result['best_eval_step']:,}, {best}")


def load_policy(path: str | Path) -> Callable[[Any], Any]:
    """Return the greedy policy of a run directory or model file: a function from observations to actions."""
    return call_tool("load_policy", path)


def evaluate_run(args: Args) -> list[float]:
    """Evaluate the model that args.evaluate names, on seeds that training never uses, and return the returns."""
    return call_tool("evaluate_run", args)


def normalize_wandb_argument(argument: str) -> list[str]:
    """A W&B sweep agent writes --double_q=False, --hidden_sizes=[64, 64] and --env_kwargs={'a': False}."""
    flag, _, text = argument.partition("=")
    default = vars(Args()).get(flag[2:].replace("-", "_")) if flag.startswith("--") else None
    if isinstance(default, bool) and text.lower() in ("true", "false"):
        return [flag if text.lower() == "true" else flag.replace("--", "--no-")]
    with suppress(ValueError, SyntaxError):  # JSON that is not a Python literal passes unchanged.
        if isinstance(default, dict):
            return [flag, json.dumps(ast.literal_eval(text))]
    return [flag, *re.findall(r"[^\[\], ]+", text)] if isinstance(default, tuple) else [argument]


def parse_args(argv: list[str] | None = None) -> Args:
    """Parse the command line. With --resume or --evaluate, that run's arguments are the defaults."""
    registry, spec = tyro.constructors.ConstructorRegistry(), tyro.constructors.PrimitiveConstructorSpec
    integer = spec(1, "INT", lambda x: int(x[0]) if x[0].isdigit() else float(x[0]), lambda _: True, lambda x: [str(x)])
    mapping = spec(1, "JSON", lambda x: json.loads(x[0]), lambda _: True, lambda x: [json.dumps(x)])
    registry.primitive_rule(lambda info: {int: integer, dict[str, Any]: mapping}.get(info.type))  # A count may be 1e6.
    argv = [part for item in (sys.argv[1:] if argv is None else argv) for part in normalize_wandb_argument(item)]
    try:
        args = tyro.cli(Args, args=argv, registry=registry)
        if args.resume or args.evaluate:
            args = tyro.cli(Args, args=argv, registry=registry, default=call_tool("load_default_args", args))
    except SystemExit as exit_request:  # A caller such as a tuner needs an ordinary exception. Code 0 follows --help.
        raise gym.error.Error("invalid arguments: see above.") if exit_request.code else exit_request from None
    return args


def main() -> None:
    try:
        args = parse_args()
        command = evaluate_run if args.evaluate else train
        command(args)
    except gym.error.Error as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
