"""DQN and Double DQN from pixels: Atari games, or any environment with image observations and discrete actions.

    y    = r + gamma * Q_target(s', a*)        (y = r if the episode terminated)
    a*   = argmax_a Q_target(s', a)            DQN: Mnih et al. 2015, doi:10.1038/nature14236
    a*   = argmax_a Q(s', a)                   --double-q: van Hasselt et al. 2016, arXiv:1509.06461
    loss = mean (Q(s, a) - y)^2

With --n-step n, r is the discounted sum of n rewards, s' is the state n steps later, and its discount is gamma^n.
--advantage-learning alpha subtracts alpha * min(max_b Q_target(s, b) - Q_target(s, a), MAX_ACTION_GAP) from y.
--self-predictive adds a loss for predicting r, termination and the hidden features of s' from those of s.
The defaults are tuned for 1M steps, and are not the paper's: docs/algorithms.md has both.
Example: python dqn_atari.py --env-id MsPacman-v0 --double-q --seed 2

Helpers such as ResumableEnvs, compile_method and Run are below the divider. Training needs only this file.
"""

import ast
import copy
import hashlib
import inspect
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import field, replace
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any, Literal

import ale_py
import cv2
import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium.spaces import Box, Discrete, flatdim
from gymnasium.utils.env_checker import data_equivalence
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "DQN"
Fraction = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(gt=0, le=2**16)]
Array = np.ndarray
Metrics = dict[str, Any]  # TensorBoard tag -> value
STACK_SIZE = 4  # frames per observation, since a single frame shows no motion
FIRE = 1  # action index, in the games that have it
MAX_ACTION_GAP = 3  # bounds the advantage-learning term, which is large for an action that loses a life


@dataclass(config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    """Train DQN from pixels. Step counts are summed over environments; an Atari step is --frame-skip frames."""

    env_id: str = "MsPacman-v0"  # ALE id such as ALE/Breakout-v5, or any id with image observations
    total_timesteps: PositiveInt = 1_000_000  # environment steps to train for
    num_envs: Size = 32  # environments stepped together
    double_q: bool = False  # select the next action with the online network (Double DQN)
    dueling: bool = False  # learn Q as a state value plus an advantage
    n_step: Size = 1  # rewards summed before bootstrapping
    prioritized: bool = False  # sample transitions by TD error
    advantage_learning: Annotated[Fraction, Field(lt=1)] = 0.0  # fraction of its action gap subtracted from a target
    self_predictive: bool = False  # also learn to predict the next hidden features, the reward and termination
    self_predictive_weight: PositiveFloat = 20.0  # weight of that loss, in units of the mean squared reward
    network: Literal["small", "nature"] = "small"  # nature is the paper's, with seven times the arithmetic
    screen_size: Literal[56, 84] = 56  # frame width and height for the small network; nature always uses 84
    reward_shape: Literal["sqrt", "clip"] = "sqrt"  # learn from each reward's signed square root, or clip to [-1, 1]
    life_loss: bool = True  # treat a lost life as terminal for learning; the game continues
    huber: bool = False  # use the paper's Huber loss, which downweights rare large errors such as a death
    learning_rate: PositiveFloat = 8e-4  # Adam step size
    learning_rate_decay: Fraction = 0.95  # fraction by which the step size decays, linearly over the run
    gamma: Fraction = 0.98  # discount factor
    batch_size: Size = 160  # transitions per update
    buffer_size: PositiveInt = 100_000  # replay capacity in transitions: 3 kB each, or 7 kB at 84x84
    learning_starts: NonNegativeInt = 5_000  # steps before the first update
    train_frequency: PositiveInt = 32  # steps between updates
    target_network_frequency: PositiveInt = 1_000  # steps between target network updates
    tau: Annotated[Fraction, Field(gt=0)] = 1.0  # Polyak averaging coefficient; 1 copies the online network
    start_e: Fraction = 1.0  # initial probability of a random action; with --init-from, 1 means --end-e
    end_e: Fraction = 0.01  # final probability of a random action
    exploration_steps: NonNegativeInt = 50_000  # steps over which epsilon decays; 0 starts at --end-e
    exploration_fraction: Fraction | None = None  # overrides --exploration-steps with a fraction of the run
    max_grad_norm: NonNegativeFloat = 0.0  # clip the gradient to this norm; 0 disables clipping
    frame_skip: PositiveInt = 4  # total frames per step, whatever the id would skip; Atari only
    eval_epsilon: Fraction = 0.001  # probability of a random action in evaluation

    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON object passed to gym.make
    exp_name: str = Path(__file__).stem  # experiment name in run directories, plots and W&B
    seed: NonNegativeInt = 1  # random seed
    runs_dir: Path = Path("runs")  # parent of the run directories
    eval_frequency: NonNegativeInt = 250_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: PositiveInt = 10  # episodes per evaluation
    checkpoint_frequency: NonNegativeInt = 100_000  # steps between checkpoints; 0: only at the start and when stopped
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
    env_threads: NonNegativeInt = 0  # emulator threads; 0 uses every available core
    compile: bool = True  # compile the update; --no-compile runs the same code eagerly, for a debugger
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of hidden layers; auto: TF32 on a GPU, bf16 where faster


class LifeLossWrapper(gym.Wrapper):
    """Adds info["life_lost"]. Forces FIRE after a reset or a lost life, because games such as Breakout wait for it."""

    def __init__(self, env: gym.Env, fire_step_count: int) -> None:
        super().__init__(env)
        self.fire_step_count = fire_step_count

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        self.lives, self.fire_steps_left = info["lives"], self.fire_step_count
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(FIRE if self.fire_steps_left > 0 else action)
        life_lost, self.lives = info["lives"] < self.lives, info["lives"]
        self.fire_steps_left = self.fire_step_count if life_lost else self.fire_steps_left - 1
        return obs, reward, terminated, truncated, info | {"life_lost": life_lost}


def make_env(args: Args, render_mode: str | None = None) -> gym.Env:
    """Create one environment that shows its last four grayscale frames. An Atari episode is a whole game."""
    cv2.setNumThreads(0)  # OpenCV's thread pool would compete with parallel runs.
    screen_size = args.screen_size if args.network == "small" else 84
    if "ale_py" in str(gym.spec(parse_env_id(args)[1]).entry_point):
        if args.env_kwargs.get("frameskip", 1) != 1:
            raise gym.error.Error("--env-kwargs cannot set frameskip. Use --frame-skip.")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        env: gym.Env = RecordRawReturn(make_base_env(args, render_mode, frameskip=1, obs_type="grayscale"))
        action_meanings = env.get_wrapper_attr("get_action_meanings")()
        noop_max = 30 if action_meanings[0] == "NOOP" else 0
        env = gym.wrappers.AtariPreprocessing(env, noop_max, frame_skip=args.frame_skip, screen_size=screen_size)
        env.metadata = env.metadata | {"render_fps": 60 / args.frame_skip}
        # Sticky actions ignore a new action on one frame in four, so FIRE is held for 12 frames.
        env = LifeLossWrapper(env, math.ceil(12 / args.frame_skip) if action_meanings[FIRE] == "FIRE" else 0)
    else:
        env = preprocess_images(RecordRawReturn(make_base_env(args, render_mode)), screen_size)
    env = gym.wrappers.FrameStackObservation(env, STACK_SIZE)
    return RecordRawReturn(env)  # Here it only marks the observations that load_policy takes.


def preprocess_images(env: gym.Env, screen_size: int) -> gym.Env:
    """Convert a non-Atari environment's images to square grayscale frames."""
    images, actions = env.observation_space, env.action_space
    if not (isinstance(actions, Discrete) and actions.start == 0):
        raise gym.error.Error(f"action_space {actions} is not Discrete(n). Wrap it, or use td3_continuous.py.")
    if not (isinstance(images, Box) and images.dtype == np.uint8 and len(images.shape) in (2, 3)):
        raise gym.error.Error(f"observation_space {images} is not a uint8 image. For vectors, use dqn_lunar.py.")
    channel_axis = () if len(images.shape) == 2 else 0 if images.shape[0] < images.shape[2] else 2  # (): no axis
    grayscale_space = Box(0, 255, np.zeros(images.shape).mean(channel_axis).shape, np.uint8)
    env = gym.wrappers.TransformObservation(env, lambda image: np.uint8(image.mean(channel_axis)), grayscale_space)
    return gym.wrappers.ResizeObservation(env, (screen_size, screen_size))


class NativeAtariEnvs(gym.vector.VectorWrapper):
    """make_env's preprocessing on ALE's multithreaded C++ vector environment, with ResumableEnvs's interface."""

    instance_conflict = None  # ALE instances are independent, so Run may evaluate during training.

    def __init__(self, args: Args, env: gym.Env, game_kwargs: dict[str, Any]) -> None:
        size, noop_max = env.get_wrapper_attr("screen_size")[0], env.get_wrapper_attr("noop_max")
        options = dict(img_height=size, img_width=size, frameskip=args.frame_skip, maxpool=args.frame_skip > 1)
        options.update(noop_max=noop_max, stack_num=1, reward_clipping=False, use_fire_reset=False)
        core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        options.update(num_threads=min(args.num_envs, args.env_threads or core_count))
        super().__init__(ale_py.AtariVectorEnv(num_envs=args.num_envs, **game_kwargs, **options))
        self.single_observation_space = env.observation_space
        self.seed, self.envs, self.fire_step_count = args.seed, [env], env.get_wrapper_attr("fire_step_count")

    def restart_episodes(self, step: int) -> None:
        seeds = np.random.default_rng([self.seed, 2, step]).integers(2**31, size=self.num_envs)
        frames, infos = self.env.reset(seed=seeds)  # type: ignore[arg-type]
        self.obs, self.lives = frames.repeat(STACK_SIZE, axis=1), infos["lives"]
        self.episode_step, self.raw_return = np.zeros(self.num_envs, int), np.zeros(self.num_envs)
        self.fire_steps_left = np.full(self.num_envs, self.fire_step_count)

    def step(self, actions: Any) -> Any:
        actions = np.where(self.fire_steps_left > 0, FIRE, actions)
        frames, rewards, terminated, truncated, infos = self.env.step(actions)
        next_obs = self.obs = np.concatenate([self.obs[:, 1:], frames], axis=1)
        life_lost, self.lives = infos["lives"] < self.lives, infos["lives"]
        infos.update(life_lost=life_lost, raw_return=self.raw_return + rewards, episode_length=self.episode_step + 1)
        if (done := terminated | truncated).any():  # Resetting now preempts ALE's next-step autoreset.
            frames, reset_infos = self.env.reset(options={"reset_mask": done})
            self.obs, self.lives = np.where(done[:, None, None, None], frames, next_obs), reset_infos["lives"]
        self.raw_return, self.episode_step = infos["raw_return"] * ~done, infos["episode_length"] * ~done
        self.fire_steps_left = np.where(life_lost | done, self.fire_step_count, self.fire_steps_left - 1)
        return next_obs, rewards.astype(float), terminated, truncated, infos

    def state_dict(self) -> dict[str, Any]:
        return {}  # ALE cannot save the games in progress, so --resume starts new ones.


def make_vector_env(args: Args) -> Any:
    """Use ALE's native vector environment, unless that would bypass an option or an edit to make_env."""
    spec = gym.spec(parse_env_id(args)[1])
    if args.num_envs > 1 and "ale_py" in str(spec.entry_point):
        game_kwargs = {key: value for key, value in (spec.kwargs | args.env_kwargs).items() if key != "frameskip"}
        supported_keys = {"game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}
        is_supported = game_kwargs.keys() == supported_keys and not (spec.max_episode_steps or spec.additional_wrappers)
        sources = [inspect.getsource(make_env), inspect.getsource(make_base_env), inspect.getsource(LifeLossWrapper)]
        if is_supported and compute_hash(sources).startswith("b9cd3d8b"):  # the code that NativeAtariEnvs reproduces
            return NativeAtariEnvs(args, make_env(args), game_kwargs)
        print("make_env or its options differ from ALE's native vector environment: stepping make_env, on one core.")
    return ResumableEnvs(args, min_steps_per_seed=5_000)  # Seeding the emulator takes 0.1 s.


def compute_reward_and_discount(args: Args, reward: Any, terminated: Any, info: dict[str, Any]) -> tuple[Any, Any]:
    """Compress rewards, so that one learning rate suits every game. A truncated episode still bootstraps."""
    magnitude = np.sqrt(np.abs(reward)) if args.reward_shape == "sqrt" else np.minimum(np.abs(reward), 1)
    is_terminal = terminated | (args.life_loss & info.get("life_lost", False))
    return np.sign(reward) * magnitude, np.where(is_terminal, 0.0, args.gamma)


def to_channels_last(stacks: Tensor) -> Tensor:
    """Return the same (B, 4, H, W) values in QNetwork's memory layout."""
    if not (stacks.is_cpu and stacks.dtype == torch.uint8):
        return stacks.contiguous(memory_format=torch.channels_last)
    channels = stacks.numpy().reshape(len(stacks), STACK_SIZE, -1).swapaxes(0, 1)
    pixels = cv2.merge(list(channels))  # OpenCV is faster than torch at this copy.
    return torch.from_numpy(pixels.reshape(len(stacks), *stacks.shape[2:], STACK_SIZE)).permute(0, 3, 1, 2)


class QNetwork(nn.Module):
    """Frames (B, 4, H, W) in [0, 255] -> action values (B, num_actions), and hidden features (B, width)."""

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        if args.network == "small":
            self.pixel_scale, size, width = 64, args.screen_size, 256  # The first layer gives a 14x14 grid of patches.
            self.body = nn.Sequential(nn.Conv2d(STACK_SIZE, 32, kernel_size=size // 14, stride=size // 14), nn.ReLU())
            self.body += nn.Sequential(nn.Conv2d(32, 32, kernel_size=4, stride=2), nn.ReLU())
            self.body += nn.Sequential(nn.Flatten(), nn.Linear(32 * 6 * 6, width), nn.LayerNorm(width), nn.ReLU())
        else:
            self.pixel_scale, size, width = 255, 84, 512
            self.body = nn.Sequential(nn.Conv2d(STACK_SIZE, 32, kernel_size=8, stride=4), nn.ReLU())
            self.body += nn.Sequential(nn.Conv2d(32, 64, kernel_size=4, stride=2), nn.ReLU())
            self.body += nn.Sequential(nn.Conv2d(64, 64, kernel_size=3, stride=1), nn.ReLU())
            self.body += nn.Sequential(nn.Flatten(), nn.Linear(64 * 7 * 7, width), nn.ReLU())
        # The small network subtracts the warm-up's mean frame, which removes the static background.
        self.mean_frame = nn.Buffer(torch.zeros(1, STACK_SIZE, size, size), persistent=args.network == "small")
        self.head = nn.Linear(width, num_actions)
        self.value = nn.Linear(width, 1) if args.dueling else None
        if args.self_predictive:  # (features, one-hot action) -> (reward, terminal logit, next features)
            self.model = nn.Sequential(nn.Linear(width + num_actions, width), nn.ELU(), nn.Linear(width, width + 2))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                is_output = layer in (self.head, self.value)  # The small network's Q starts near 0.
                nn.init.xavier_uniform_(layer.weight, gain=0.1 if is_output and args.network == "small" else 1.0)
                nn.init.zeros_(layer.get_parameter("bias"))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # faster convolutions
        self.use_bf16 = should_use_bf16(args, self.body)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        features = forward_with_autocast(self.body, (obs - self.mean_frame) / self.pixel_scale, self.use_bf16)
        q = self.head(features)
        if self.value is not None:  # Dueling: Q = V + A - mean(A). Wang et al. 2016, arXiv:1511.06581
            q = self.value(features) + q - q.mean(dim=1, keepdim=True)
        return q, features


class Adam:
    """Adam (arXiv:1412.6980), written out so that the loss, gradient and step compile into one graph."""

    def __init__(self, network: nn.Module, learning_rate: float, max_grad_norm: float, eps: float = 1e-8) -> None:
        self.max_grad_norm, self.eps = max_grad_norm, eps
        self.params = [param for param in network.parameters() if param.requires_grad]
        self.lr = self.params[0].new_tensor(learning_rate)  # Schedule it with lr.fill_(value).
        # A CUDA graph may mutate only parameters, so the optimizer state is wrapped in nn.Parameter.
        self.step_count = nn.Parameter(torch.zeros_like(self.lr))
        self.exp_avgs = [nn.Parameter(torch.zeros_like(param)) for param in self.params]
        self.exp_avg_sqs = [nn.Parameter(torch.zeros_like(param)) for param in self.params]

    def minimize(self, loss: Tensor) -> None:
        grads = torch.autograd.grad(loss, self.params, materialize_grads=True)
        with torch.no_grad():
            if self.max_grad_norm:
                norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt()
                grads = tuple(grad * (self.max_grad_norm / (norm + 1e-6)).clamp(max=1) for grad in grads)
            self.step_count.add_(1)
            # Bias correction. Stacking keeps the compiler from recomputing both powers for every weight.
            step_size, scale = torch.stack([self.lr / (1 - 0.9**self.step_count), 1 / (1 - 0.999**self.step_count)])
            for param, grad, avg, avg_sq in zip(self.params, grads, self.exp_avgs, self.exp_avg_sqs, strict=True):
                avg.lerp_(grad, 1 - 0.9)
                avg_sq.lerp_(grad.square(), 1 - 0.999)
                param.sub_(step_size * avg / ((scale * avg_sq).sqrt() + self.eps))


class SumTree:
    """Priorities in two levels, blocks and their 64 entries, so that sampling does not read every priority."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.values = torch.zeros(math.ceil(capacity / 64), 64, device=device)
        self.block_sums, self.block_maxima = self.values.sum(dim=1), self.values.amax(dim=1)

    def get_max(self) -> Tensor:
        return self.block_maxima.max().clamp(min=1)

    def update(self, indices: Tensor, priorities: Tensor) -> None:
        # "amax" makes a repeated index deterministic. A non-finite TD error is reported when it is logged.
        priorities = priorities.to(indices.device).nan_to_num(1, 1).expand_as(indices)
        self.values.view(-1).scatter_reduce_(0, indices, priorities, "amax", include_self=False)
        blocks = self.values.index_select(0, block_indices := indices // 64)
        self.block_sums[block_indices], self.block_maxima[block_indices] = blocks.sum(dim=1), blocks.amax(dim=1)

    def sample_indices(self, size: int) -> Tensor:
        """Sample blocks and then an entry of each, both in proportion to priority, by inverting cumulative sums."""
        uniform = 1 - torch.rand(2, size, 1, dtype=torch.float64, device=self.values.device)
        cumulative = self.block_sums.cumsum(dim=0, dtype=torch.float64)
        block_indices = torch.searchsorted(cumulative, uniform[0, :, 0] * cumulative[-1])
        cumulative = self.values.index_select(0, block_indices).cumsum(dim=1)
        return 64 * block_indices + torch.searchsorted(cumulative, uniform[1].float() * cumulative[:, -1:])[:, 0]


class ReplayBuffer:
    """A circular buffer of single frames. Stacks are rebuilt when sampled, which takes an eighth of the memory.

    Slot i belongs to environment i % num_envs. It holds the newest frame of one observation, and the transition
    that starts there. For one environment with episodes a and b:

        frame            a0  a1  a2  a3  b0  b1  b2      The stack at a2 is a0 a0 a1 a2, as the agent saw it.
        history_length    0   1   2   3   0   1   2      Earlier frames in the episode.
        next_obs_offset   2   2   1   -   2   1   -      Steps to next_obs, here with --n-step 2.
        priority          1   1   1   0   1   1   0      0 where no transition starts, so that it is never sampled.
    """

    def __init__(self, args: Args, obs_space: Any, action_space: gym.Space, device: torch.device) -> None:
        self.args, self.insert_count = args, 0
        self.capacity = (math.ceil(args.buffer_size / args.num_envs) + STACK_SIZE + args.n_step) * args.num_envs
        self.frames = allocate_storage((self.capacity, *obs_space.shape[1:]), np.uint8, device)
        self.device = self.frames.device
        self.history_length = torch.zeros(self.capacity, dtype=torch.long, device=self.device)
        # Columns: action, reward, discount, next_obs_offset.
        self.transitions = torch.zeros(self.capacity, 4, device=self.device)
        self.priorities = SumTree(self.capacity, self.device)
        self.newest_slots = np.arange(args.num_envs) - args.num_envs  # per environment, before wrapping
        self.batch_indices = torch.zeros(args.batch_size, dtype=torch.long, device=self.device)
        self.pending_priorities: dict[int, bool] = {}  # slot -> is_sampleable, until flush_priorities applies it

    def write_rows(self, table: Tensor, slots: Array, values: Array) -> None:
        if table.is_cpu:  # NumPy's indexing has a fraction of torch's overhead.
            array = table.numpy()
            array[slots % self.capacity] = values.astype(array.dtype, casting="safe", copy=False)  # Never truncates.
        else:
            table[to_tensor(slots % self.capacity, self.device)] = to_tensor(values, self.device)

    def add(
        self, obs: Array, action: Array, reward: Array, discount: Array, next_obs: Array, episode_step: Array
    ) -> None:
        """Store one transition per environment. episode_step counts from 0."""
        if (is_first := episode_step == 0).any():
            self.add_frames(is_first, obs[is_first, -1], episode_step[is_first])
        rows = np.float32([action, reward, discount, np.ones(len(obs))]).T  # next_obs_offset starts at 1.
        if self.args.n_step > 1:  # Extend each episode's previous n - 1 transitions by this step.
            ages = np.arange(1, self.args.n_step)
            age_indices, env_indices = np.nonzero(ages[:, None] <= episode_step)
            slots = self.newest_slots[env_indices] - ages[age_indices] * self.args.num_envs
            indices = to_tensor(slots % self.capacity, self.device)
            earlier, newest = self.transitions[indices], to_tensor(rows[env_indices], self.device)
            earlier[:, 1] += earlier[:, 2] * newest[:, 1]  # reward
            earlier[:, 2] *= newest[:, 2]  # discount
            earlier[:, 3] += 1  # next_obs_offset
            self.transitions[indices] = earlier
        self.write_rows(self.transitions, self.newest_slots, rows)
        # Only offset 0, the new transition, can be sampled. Offset 1 receives next_obs's frame, and the stacks at
        # the later offsets may include the frame that this overwrites.
        for slot in self.newest_slots.tolist():
            for offset in range(STACK_SIZE + 1):
                self.pending_priorities[(slot + offset * self.args.num_envs) % self.capacity] = offset == 0
        if len(self.pending_priorities) > 1_000:  # Bounds it during the warm-up, when sample() is not called.
            self.flush_priorities()
        self.add_frames(np.ones(len(obs), bool), next_obs[:, -1], episode_step + 1)

    def add_frames(self, env_mask: Array, frames: Array, history_length: Array) -> None:
        self.newest_slots[env_mask] += self.args.num_envs
        self.insert_count = int(self.newest_slots.max()) + 1  # A checkpoint stores only this many rows.
        self.write_rows(self.frames, self.newest_slots[env_mask], frames)
        self.write_rows(self.history_length, self.newest_slots[env_mask], history_length)

    def flush_priorities(self) -> None:
        """Give new transitions the maximum priority, and other pending slots 0. Several steps share one call."""
        indices, is_sampleable = to_tensor(np.array(list(self.pending_priorities.items())).T, self.device)
        self.priorities.update(indices, is_sampleable * self.priorities.get_max())
        self.pending_priorities.clear()

    def get_frame_stacks(self, indices: Tensor) -> Tensor:
        ages = torch.arange(STACK_SIZE - 1, -1, -1, device=self.device)
        ages = ages.minimum(self.history_length[indices, None])  # (B, 4), never reaching into an earlier episode
        frame_indices = (indices[:, None] - ages * self.args.num_envs) % self.capacity
        return to_channels_last(self.frames.index_select(0, frame_indices.flatten()).unflatten(0, (-1, STACK_SIZE)))

    def sample(self) -> tuple[Tensor, ...]:
        """Return obs, action, reward, discount, next_obs and the loss weight, each with one row per transition."""
        if self.pending_priorities:
            self.flush_priorities()
        indices = self.batch_indices = self.priorities.sample_indices(self.args.batch_size)  # uniform by default
        action, reward, discount, next_obs_offset = self.transitions[indices].split(1, dim=1)
        next_indices = (indices + next_obs_offset[:, 0].long() * self.args.num_envs) % self.capacity
        priority = self.priorities.values.take(indices)[:, None]
        weight = (priority.min() / priority).sqrt()  # importance sampling, normalized by the batch maximum
        obs, next_obs = self.get_frame_stacks(torch.cat([indices, next_indices])).chunk(2)
        return obs, action, reward, discount, next_obs, weight

    def update_priorities(self, td_errors: Tensor) -> None:
        """Set the last batch's priorities. Schaul et al. 2016, arXiv:1511.05952, with both exponents 0.5"""
        self.priorities.update(self.batch_indices, (td_errors[:, 0] + 0.01).sqrt())


class Agent:
    """Networks, optimizers and update rules. Every attribute is saved in checkpoints."""

    def __init__(self, args: Args, obs_space: gym.Space, action_space: gym.Space, device: torch.device) -> None:
        self.args, self.device = args, device
        self.rng = np.random.default_rng([args.seed, 0])
        self.num_actions = flatdim(action_space)
        self.q_network = QNetwork(args, self.num_actions).to(device).eval()
        self.target_network = copy.deepcopy(self.q_network).requires_grad_(False)
        self.optimizer = Adam(self.q_network, args.learning_rate, args.max_grad_norm, eps=1.5e-4)
        self.compiled_predict = compile_method(args, Agent.predict, device)
        self.needs_mean_frame = args.network == "small"
        if args.self_predictive:
            self.mean_squared_reward = nn.Parameter(torch.zeros((), device=device), requires_grad=False)

    def set_mean_frame(self, frames: Tensor) -> None:
        for network in self.q_network, self.target_network:
            network.mean_frame.copy_(torch.from_numpy(frames.cpu().numpy().mean(axis=0)))
        self.needs_mean_frame = False

    @torch.no_grad()
    def predict(self, obs: Tensor) -> Tensor:
        """Return the action values, (B, num_actions)."""
        return self.q_network(obs)[0]

    def predict_q_values(self, obs: np.ndarray) -> np.ndarray:
        return self.compiled_predict(self, to_channels_last(to_tensor(obs, self.device))).cpu().numpy()

    def select_actions(self, obs: np.ndarray, epsilon: float = 0.0) -> np.ndarray:
        """Epsilon-greedy, independently for each environment."""
        is_random = self.rng.random(len(obs)) < epsilon
        actions = np.zeros(len(obs), int) if is_random.all() else self.predict_q_values(obs).argmax(axis=1)
        for index in is_random.nonzero()[0]:
            actions[index] = self.rng.integers(self.num_actions)
        return actions

    def update(
        self, obs: Tensor, action: Tensor, reward: Tensor, discount: Tensor, next_obs: Tensor, weight: Tensor
    ) -> Metrics:
        """Take one gradient step. Every returned metric is logged, as its mean over the batch."""
        with torch.no_grad():
            next_q, next_features = self.target_network(next_obs)  # (B, num_actions), (B, width)
            # Double DQN: select the next action with q_network and evaluate it with target_network, to reduce bias.
            selection_q = self.q_network(next_obs)[0] if self.args.double_q else next_q
            target = reward + discount * next_q.gather(1, selection_q.argmax(dim=1, keepdim=True))  # (B, 1)
            if self.args.advantage_learning:  # Widen the action gap. Bellemare et al. 2016, arXiv:1512.04860
                target_network_q = self.target_network(obs)[0]
                action_gap = target_network_q.amax(dim=1, keepdim=True) - target_network_q.gather(1, action.long())
                target -= self.args.advantage_learning * action_gap.clamp(max=MAX_ACTION_GAP)
        q_values, features = forward_in_train_mode(self.q_network, obs)
        q = q_values.gather(1, action.long())  # (B, 1)
        loss_function = F.huber_loss if self.args.huber else F.mse_loss
        loss = (weight * loss_function(q, target, reduction="none")).mean()
        td_error = (q.detach() - target).abs()
        metrics = {"losses/td_loss": loss.detach(), "losses/q_values": q.detach(), "losses/td_error": td_error}
        if self.args.self_predictive:  # After SPR, arXiv:2007.05929, and MR.Q, arXiv:2501.16142.
            one_hot_action = action == torch.arange(self.num_actions, device=self.device)
            prediction = self.q_network.model(torch.cat([features, one_hot_action], dim=1))
            model_loss = F.mse_loss(prediction[:, 2:], next_features) + 0.003 * F.mse_loss(prediction[:, :1], reward)
            model_loss += 0.1 * F.binary_cross_entropy_with_logits(prediction[:, 1:2], (discount == 0).float())
            metrics["losses/model_loss"] = model_loss.detach()
            # The TD loss scales with the squared reward, so a constant weight would suit only some games.
            self.mean_squared_reward.lerp_(reward.square().mean(), 1 / (self.optimizer.step_count.detach() + 1))
            loss = loss + self.args.self_predictive_weight * self.mean_squared_reward * model_loss
        self.optimizer.minimize(loss)
        return metrics


def compute_epsilon(args: Args, step: int, planned_steps: int) -> float:
    """Decay linearly from start_e to end_e."""
    start_e = args.end_e if args.init_from and args.start_e == 1 else args.start_e
    fraction = args.exploration_fraction
    duration = args.exploration_steps if fraction is None else fraction * planned_steps
    return args.end_e if step >= duration else start_e + (args.end_e - start_e) * step / duration


def count_multiples(frequency: int, start: int, end: int) -> int:
    """Return how many multiples of frequency lie in (start, end]."""
    return max(0, end // frequency - start // frequency)


def evaluate(args: Args, agent: Agent, env: gym.Env, rng: np.random.Generator) -> tuple[list[dict], float]:
    """Run episodes. Return their final infos, and the mean of Q minus the observed discounted return."""
    final_infos, q_errors = [], []
    for _ in range(args.eval_episodes):
        obs, info = env.reset(seed=int(rng.integers(2**31)))
        transitions = []
        terminated = truncated = False
        while not (terminated or truncated):
            q = agent.predict_q_values(obs[None])[0]
            action = int(rng.integers(len(q)) if rng.random() < args.eval_epsilon else q.argmax())
            obs, reward, terminated, truncated, info = env.step(action)
            transitions.append((float(q[action]), *compute_reward_and_discount(args, reward, terminated, info)))
        final_infos.append(info)
        discounted_return = float(agent.predict_q_values(obs[None]).max())  # Bootstraps at a time limit.
        for value, reward, discount in reversed(transitions):
            discounted_return = reward + discount * discounted_return
            q_errors.append(value - discounted_return)
    return final_infos, float(np.mean(q_errors))


def train(args: Args) -> Path:
    """Train an agent and return its run directory."""
    args = replace(args)  # Validates again, in case the caller assigned to a field.
    device = configure_torch(args)
    envs = make_vector_env(args)
    spaces = envs.single_observation_space, envs.single_action_space
    agent, buffer = Agent(args, *spaces, device), ReplayBuffer(args, *spaces, device)
    update = compile_method(args, Agent.update, device)

    def get_checkpoint_state() -> dict[str, Any]:
        """Add your own objects here, such as a scheduler. Store plain numbers on the agent."""
        return {"envs": envs, "agent": agent, "buffer": buffer}

    with Run(args, get_checkpoint_state) as run:
        step = run.start()
        while step < args.total_timesteps:
            # Act.
            with run.checkpoint_on_error(step):
                obs, episode_step = envs.obs, envs.episode_step
                epsilon = compute_epsilon(args, step, run.planned_steps)
                actions = agent.select_actions(obs, epsilon)
                next_obs, rewards, terminated, truncated, infos = envs.step(actions)
            previous_step, step = step, step + args.num_envs

            # Store.
            rewards, discounts = compute_reward_and_discount(args, rewards, terminated, infos)
            buffer.add(obs, actions, rewards, discounts, next_obs, episode_step)
            run.log_episodes(step, terminated | truncated, infos)

            # Learn.
            if step > args.learning_starts and agent.needs_mean_frame:
                agent.set_mean_frame(buffer.frames[: buffer.newest_slots.min() + 1])
            decay = 1 - args.learning_rate_decay * min(1.0, step / run.planned_steps)
            agent.optimizer.lr.fill_(decay * args.learning_rate)
            for _ in range(count_multiples(args.train_frequency, max(previous_step, args.learning_starts), step)):
                metrics = update(agent, *buffer.sample())
                run.report(metrics)
                if args.prioritized:
                    buffer.update_priorities(metrics["losses/td_error"])
            for _ in range(count_multiples(args.target_network_frequency, previous_step, step)):
                soft_update(agent.target_network, agent.q_network, args.tau)

            # Log, evaluate and save.
            if run.is_due(step, run.log_frequency):
                run.report({"charts/epsilon": epsilon})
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
