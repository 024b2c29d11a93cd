"""TD3 for bounded continuous actions: DDPG with twin critics, target noise and a delayed actor.

    a'          = clip(actor_target(s') + clip(noise, -c, c), -1, 1)
    y           = r + gamma * min_i Q_target_i(s', a')        (y = r if the episode terminated)
    critic loss = sum_i mean (Q_i(s, a) - y)^2
    actor loss  = -mean Q_1(s, actor(s))                      Fujimoto et al. 2018, arXiv:1802.09477

For example: python td3_continuous.py --env-id InvertedPendulum-v5 --total-timesteps 3e4 --eval-frequency 2500

What is used before it is defined, such as Task, Episodes, accelerate and Run, is a helper from below the divider.
"""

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
import zipfile
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, field, replace
from importlib import import_module
from importlib.util import find_spec
from itertools import count, pairwise, takewhile, zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal

import filelock
import gymnasium as gym
import imageio
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, flatdim, flatten
from gymnasium.wrappers import TimeLimit, TransformAction, TransformObservation
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Fraction = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(gt=0, le=2**16)]
Sizes = Annotated[tuple[Size, ...], Field(min_length=1)]
Figures = dict[str, Any]  # a TensorBoard tag for each number


@dataclass(config={"extra": "forbid", "allow_inf_nan": False})
class Args:
    """Train TD3. Steps are environment steps, and noise is in units of half the action range."""

    env_id: str = "HalfCheetah-v5"  # a Gymnasium id, or module:Env-v0 for your own
    total_timesteps: PositiveInt = 1_000_000  # steps to train for
    num_critics: Size = 2  # critics, of which the target takes the lowest
    policy_noise: NonNegativeFloat = 0.2  # the standard deviation of the noise on the target's action
    noise_clip: NonNegativeFloat = 0.5  # the limit of that noise
    policy_frequency: PositiveInt = 2  # critic updates per update of the actor and the target networks
    learning_rate: PositiveFloat = 1e-3  # Adam's step size
    actor_learning_rate: PositiveFloat | None = None  # overrides --learning-rate for the actor
    critic_learning_rate: PositiveFloat | None = None  # overrides --learning-rate for the critic
    gamma: Fraction = 0.99  # the discount
    tau: Annotated[Fraction, Field(gt=0)] = 0.01  # how far the target networks move to the online ones each time
    batch_size: Size = 256  # transitions per update
    buffer_size: PositiveInt = 1_000_000  # transitions that replay remembers
    learning_starts: NonNegativeInt | None = None  # random steps at first; None: a sixth of the run, up to 50,000
    updates_per_step: PositiveInt = 1  # critic updates per step
    exploration_noise: NonNegativeFloat = 0.25  # the standard deviation of the noise on actions in training
    actor_hidden_sizes: Sizes = (256, 256)  # the width of each hidden layer of the actor
    critic_hidden_sizes: Sizes = (256, 256)  # the width of each hidden layer of a critic
    layer_norm: bool = False  # normalise each hidden layer of a critic

    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object of options for gym.make
    exp_name: str = Path(__file__).stem  # the run's name in folders, plots and W&B
    seed: NonNegativeInt = 1  # the same seed gives the same run
    runs_dir: Path = Path("runs")  # where run folders go
    eval_frequency: NonNegativeInt = 10_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: PositiveInt = 10  # episodes in each evaluation
    checkpoint_frequency: NonNegativeInt = 20_000  # steps between checkpoints; 0: only at the start and when stopped
    keep_checkpoint: bool = False  # keep the last checkpoint, so that the finished run can be extended
    resume: Path | None = None  # go on with this run folder, taking its settings from it
    evaluate: Path | None = None  # do not train: play this run folder's model
    save_model: bool = True  # save the networks as model.pt at each evaluation
    capture_video: bool = False  # film an episode at evaluations 1, 2, 4, 8... and at the end
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "offpolicy"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a CUDA GPU if there is one
    torch_deterministic: bool = True  # keep cuDNN to kernels that repeat exactly
    threads: PositiveInt = 1  # CPU threads for PyTorch
    compile: bool = True  # compile the update; --no-compile runs the same code eagerly, for a debugger
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of hidden layers; auto: bf16 where the CPU has it and it pays


def make_env(args: Args, render_mode: str | None = None) -> gym.Env:
    """One environment, with float32 vectors for observations and for actions in [-1, 1]."""
    env: gym.Env = Task(open_env(args, render_mode))
    box = env.action_space
    if not (isinstance(box, Box) and np.issubdtype(box.dtype, np.floating) and box.is_bounded()):
        raise Refusal(f"the actions are {box}, not a float Box with finite bounds. For Discrete, use dqn_lunar.py.")
    centre, half = box.low / 2 + box.high / 2, box.high / 2 - box.low / 2

    def rescale(action: np.ndarray) -> np.ndarray:
        return (centre + half * action.reshape(box.shape)).clip(box.low, box.high).astype(box.dtype)

    env = TransformAction(env, rescale, Box(-1, 1, (flatdim(box),)))
    space = env.observation_space
    try:
        vectors = Box(-np.inf, np.inf, (flatdim(space),))
    except (NotImplementedError, ValueError):
        raise Refusal(f"the observations are {space}. Wrap it to give observations of one fixed size.") from None
    # np.array copies, since some environments write every observation into one array.
    env = TransformObservation(env, lambda obs: np.array(flatten(space, obs), np.float32), vectors)
    return env


class MLP(nn.Module):
    """Joins its inputs, and passes them through hidden layers, which may multiply in bf16, and a last one in fp32."""

    def __init__(self, args: Args, sizes: list[int], layer_norm: bool = False) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for inputs, outputs in pairwise(sizes[:-1]):
            self.body.append(nn.Linear(inputs, outputs))
            if layer_norm:
                self.body.append(nn.LayerNorm(outputs))
            self.body.append(nn.ReLU())
        self.head = nn.Linear(sizes[-2], sizes[-1])
        self.bf16 = wants_bf16(args, self.body)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.head(in_precision(self.body, torch.cat(inputs, dim=1), self.bf16))


class Actor(MLP):
    def forward(self, *obs: Tensor) -> Tensor:
        return super().forward(*obs).tanh()


class Adam:
    """Adam, written out so that the loss, gradient and step compile as one graph. Kingma and Ba, arXiv:1412.6980"""

    def __init__(self, network: nn.Module, learning_rate: float) -> None:
        self.params = [p for p in network.parameters() if p.requires_grad]
        self.lr = self.params[0].new_tensor(learning_rate)  # To schedule it: lr.fill_(rate).
        self.steps = nn.Parameter(torch.zeros_like(self.lr))  # A CUDA graph may change only parameters in place.
        self.means = [nn.Parameter(torch.zeros_like(p)) for p in self.params]
        self.squares = [nn.Parameter(torch.zeros_like(p)) for p in self.params]

    def minimize(self, loss: Tensor) -> None:
        grads = torch.autograd.grad(loss, self.params, materialize_grads=True)
        with torch.no_grad():
            self.steps.add_(1)
            # Both averages start at 0, so each is scaled up. Unstacked, the powers would compile into every loop.
            rate, square_scale = torch.stack([self.lr / (1 - 0.9**self.steps), 1 / (1 - 0.999**self.steps)])
            for p, grad, mean, square in zip(self.params, grads, self.means, self.squares, strict=True):
                mean.lerp_(grad, 1 - 0.9)
                square.lerp_(grad.square(), 1 - 0.999)
                p.sub_(rate * mean / ((square_scale * square).sqrt() + 1e-8))


class ReplayBuffer:
    """A ring of rows [obs, action, reward, discount, next_obs], so that a batch is one gather."""

    def __init__(self, args: Args, env: gym.Env) -> None:
        self.args, self.capacity, self.added = args, args.buffer_size, 0
        self.rng = np.random.default_rng([args.seed, 1])
        self.widths = [flatdim(env.observation_space), flatdim(env.action_space), 1, 1, flatdim(env.observation_space)]
        self.rows = allocate((self.capacity, sum(self.widths)), np.float32)

    def add(self, obs: np.ndarray, action: np.ndarray, reward: float, discount: float, next_obs: np.ndarray) -> None:
        self.rows[self.added % self.capacity] = np.concatenate([obs, action, (reward, discount), next_obs])
        self.added += 1

    def sample(self) -> tuple[Tensor, ...]:
        picks = self.rng.integers(min(self.added, self.capacity), size=self.args.batch_size)
        return torch.from_numpy(self.rows.take(picks, axis=0)).split_with_sizes(self.widths, dim=1)


class Agent:
    """The learner. Whatever it keeps in an attribute goes into checkpoints."""

    def __init__(self, args: Args, env: gym.Env, device: torch.device) -> None:
        self.args, self.device = args, device
        self.rng = np.random.default_rng([args.seed, 0])
        obs_size, action_size = flatdim(env.observation_space), flatdim(env.action_space)
        self.actor = Actor(args, [obs_size, *args.actor_hidden_sizes, action_size]).to(device).eval()
        sizes = [obs_size + action_size, *args.critic_hidden_sizes, 1]
        critics = [MLP(args, sizes, args.layer_norm) for _ in range(args.num_critics)]
        self.critics = nn.ModuleList(critics).to(device).eval()
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer = Adam(self.actor, args.actor_learning_rate or args.learning_rate)
        self.critic_optimizer = Adam(self.critics, args.critic_learning_rate or args.learning_rate)

    @torch.inference_mode()
    def act(self, obs: np.ndarray, noise: float = 0.0) -> np.ndarray:
        action = self.actor(torch.from_numpy(obs[None]).to(self.device)).cpu().numpy()[0]
        if noise:
            action = (action + noise * self.rng.standard_normal(action.shape, np.float32)).clip(-1, 1)
        return action

    @torch.inference_mode()
    def values(self, observations: np.ndarray) -> list[float]:
        """Q of the actor's action, for each row."""
        obs = torch.from_numpy(observations).to(self.device)
        return self.critics[0](obs, self.actor(obs)).flatten().tolist()

    def update_critic(self, obs: Tensor, action: Tensor, reward: Tensor, discount: Tensor, next_obs: Tensor) -> Figures:
        """One gradient step towards the target. Every figure that it returns is logged."""
        with torch.no_grad():
            next_action = self.target_actor(next_obs)
            # Target smoothing: with noise on the action, a narrow peak in a critic is worth little.
            noise = self.args.policy_noise * torch.randn_like(next_action)
            next_action = (next_action + noise.clamp(-self.args.noise_clip, self.args.noise_clip)).clamp(-1, 1)
            # Clipped double Q: the actor seeks out a critic's errors, so trust the lowest estimate.
            next_q = torch.stack([critic(next_obs, next_action) for critic in self.target_critics]).amin(dim=0)
            target = reward + discount * next_q  # (B, 1)
        qs = [in_train_mode(critic, obs, action) for critic in self.critics]  # each (B, 1)
        losses = [F.mse_loss(q, target) for q in qs]
        loss = torch.stack(losses).sum()
        self.critic_optimizer.minimize(loss)
        figures = {"losses/qf_loss": loss.detach()}
        for i, (q, q_loss) in enumerate(zip(qs, losses, strict=True), start=1):
            figures |= {f"losses/qf{i}_values": q.detach().mean(), f"losses/qf{i}_loss": q_loss.detach()}
        return figures

    def update_actor(self, obs: Tensor) -> Figures:
        """One gradient step up the critic's slope; then the target networks follow a little."""
        loss = -self.critics[0](obs, in_train_mode(self.actor, obs)).mean()
        self.actor_optimizer.minimize(loss)
        follow(self.target_actor, self.actor, self.args.tau)
        follow(self.target_critics, self.critics, self.args.tau)
        return {"losses/actor_loss": loss.detach()}


def evaluate(args: Args, agent: Agent, env: gym.Env, rng: np.random.Generator) -> tuple[list[float], float]:
    """Each episode's return, and the mean of Q minus the discounted return that really followed."""
    returns, errors = [], []
    for _ in range(args.eval_episodes):
        obs, info = env.reset(seed=int(rng.integers(2**31)))
        seen, rewards = [obs], []
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, info = env.step(agent.act(obs))
            seen.append(obs)
            rewards.append(float(reward))
        returns.append(info["true_return"])
        *values, last_value = agent.values(np.stack(seen))
        followed = 0.0 if terminated else last_value  # At a time limit, Q stands in for the rest.
        for value, reward in zip(reversed(values), reversed(rewards), strict=True):
            followed = reward + args.gamma * followed
            errors.append(value - followed)
    return returns, float(np.mean(errors))


def train(args: Args) -> Path:
    """Train an agent, and return its run folder."""
    args, device = prepare(args)
    env = Episodes(make_env(args), args.seed)
    agent, buffer = Agent(args, env, device), ReplayBuffer(args, env)
    # These are handed the agent, so the loop may make a new one.
    update_critic, update_actor = accelerate(args, Agent.update_critic), accelerate(args, Agent.update_actor)

    def state() -> dict[str, Any]:
        """What a checkpoint holds. Add your own objects, such as a scheduler; keep plain numbers on the agent."""
        return {"env": env, "agent": agent, "buffer": buffer}

    with env, Run(args, state) as run:
        steps_done = run.start_or_resume()
        if args.learning_starts is None:  # Varied data keeps the actor from settling early on a poor habit.
            args.learning_starts = min(50_000, run.planned_steps // 6)
        for step in range(steps_done + 1, args.total_timesteps + 1):
            # Act.
            obs = env.obs
            if step > args.learning_starts:
                action = agent.act(obs, args.exploration_noise)
            else:
                action = agent.rng.uniform(-1, 1, flatdim(env.action_space)).astype(np.float32)
            next_obs, reward, terminated, truncated, info = env.step(action)

            # Store. Only termination zeroes the discount: at a time limit, the state still had a future.
            buffer.add(obs, action, reward, 0.0 if terminated else args.gamma, next_obs)
            if terminated or truncated:
                run.log_episode(step, info["true_return"], env.t)
                env.next_episode()

            # Learn.
            if step > args.learning_starts:
                updates_done = (step - args.learning_starts - 1) * args.updates_per_step
                for update in range(1, args.updates_per_step + 1):
                    batch = buffer.sample()
                    run.report(update_critic(agent, *batch))
                    if (updates_done + update) % args.policy_frequency == 0:  # The delay lets the critics settle first.
                        run.report(update_actor(agent, batch[0]))

            # Log, evaluate and save.
            if run.due(step, run.log_frequency):
                run.log_reports(step)
            if run.due(step, args.eval_frequency):
                run.evaluate(step)
            if run.due(step, args.checkpoint_frequency) or run.stop_signal:
                run.checkpoint(step)  # After Ctrl-C or SIGTERM, this also ends the run.
        run.finish()
    return run.folder


# ======== The algorithm ends here. The helpers below are the same text in every script. ========

FORMAT = 2  # of config.json, checkpoint.pt and model.pt
SCRIPT, SOURCE = Path(__file__).resolve(), Path(__file__).read_bytes()
# Flags that do not define the experiment: a resumed run may change them, and groups ignore them.
FREE_FLAGS = {"cuda", "torch_deterministic", "threads", "compile", "track", "wandb_project_name", "wandb_entity"}
FREE_FLAGS |= {"capture_video", "save_model", "checkpoint_frequency", "keep_checkpoint"}
FREE_FLAGS |= {"runs_dir", "resume", "evaluate"}
# What a stored run did, where it lacks a flag of today's.
EARLIER_FLAGS = dict(network="nature", screen_size=84, reward_shape="clip", life_loss=False, learning_rate_decay=0)
BOX2D_INSTALL_COMMAND = "pip install swig setuptools && pip install --no-build-isolation box2d-py"
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
STATE_METHODS = {"state_dict": "load_state_dict", "get_state": "set_state", "getstate": "setstate"}
Refusal = gym.error.Error  # Gymnasium's own refusals are of this class too. main shows one as a single line.


def finite(name: str, value: Any) -> Any:
    if not (math.isfinite(value) if isinstance(value, int | float) else np.isfinite(value).all()):
        raise Refusal(f"{name} is {value}. Check the environment's numbers, or lower the learning rate.")
    return value


def on_gpu(args: Args) -> bool:
    return args.cuda and torch.cuda.is_available()


def prepare(args: Args) -> tuple[Args, torch.device]:
    """Check the flags again, in case a program has changed one, and set PyTorch up."""
    args = replace(args)
    if args.capture_video:
        os.environ.setdefault("MUJOCO_GL", "egl" if sys.platform == "linux" else "glfw")  # EGL needs no display.
        with make_env(args, "rgb_array") as env:  # If it cannot draw, fail now and not at the first film.
            env.reset(seed=0)
            finite("a frame", env.render())
    np.empty(30_000_000, np.uint8)  # Once it has freed a block this large, malloc reuses each batch's memory.
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    if args.compile:
        torch.compiler.reset()
        dynamo: Any = torch._dynamo
        with suppress(AttributeError):  # An older PyTorch leaves the gradient out of the graph, which is slower.
            dynamo.config.skip_nnmodule_hook_guards = False
            dynamo.config.trace_autograd_ops = True
        dynamo.on_compile_start(lambda _: tqdm.write("Compiling: up to a minute, or seconds once cached."))
        if sys.platform != "win32":  # The compiler inherits this mask, so Ctrl-C stops the run and not the build.
            dynamo.on_compile_start(lambda _: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS))
            dynamo.on_compile_end(lambda _: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS))
    return args, torch.device("cuda" if on_gpu(args) else "cpu")


def in_train_mode(network: nn.Module, *inputs: Tensor) -> Tensor:
    """Networks rest in eval mode. Dropout and BatchNorm train only in the pass that their network learns from."""
    output = network.train()(*inputs)
    network.eval()
    return output


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Move the target's weights a share tau of the way to the online ones, and copy buffers such as BatchNorm's."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)
    for old_buffer, new_buffer in zip(target.buffers(), online.buffers(), strict=True):
        old_buffer.copy_(new_buffer)


def wants_bf16(args: Args, layers: nn.Module) -> bool:
    native = not on_gpu(args) and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    large = args.batch_size * max(p.numel() for p in layers.parameters()) >= 2**22  # Small products gain nothing.
    return args.precision == "bf16" or (args.precision == "auto" and native and large)


def in_precision(layers: nn.Module, x: Tensor, bf16: bool) -> Tensor:
    """Weights and results stay in fp32. For one row, casting the weights would cost more than it saves."""
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False) if bf16 and len(x) > 1 else nullcontext():
        return layers(x).float()


def accelerate(args: Args, method: Callable) -> Callable:
    """A method of Agent, compiled to C++ or to a CUDA graph, and again if a layer or a number that it reads changes."""
    gpu = on_gpu(args)
    options: Any = {"triton.cudagraphs": True} if gpu else {"cpp_wrapper": True, "size_asserts": False}
    options.update(fallback_random=True, compile_threads=1)  # The first keeps eager PyTorch's random draws.
    # The graph alone settles what these do. Unless PyTorch is told so, it traces the gradient anew at every start.
    pure = "torch.autograd.grad", "torch.amp.autocast_mode._enter_autocast", "torch.amp.autocast_mode._exit_autocast"
    options.update(unsafe_marked_cacheable_functions=dict.fromkeys(pure, ""))
    whole_graph = [True, False] if args.compile else []  # The fastest way first: as one graph, or else in pieces.
    ways = [torch.compile(method, fullgraph=whole, dynamic=False, options=options) for whole in whole_graph]

    def call(agent: Agent, *inputs: Any) -> Any:
        tensors = [torch.as_tensor(x, device=agent.device) for x in inputs]  # so that no schedule is compiled in
        while ways:
            try:
                outputs = ways[0](agent, *tensors)  # Copied on a GPU, where the next call overwrites them.
                return torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, outputs) if gpu else outputs
            except Exception as error:  # A bug of yours fails again below, with its own traceback.
                del ways[0]
                from_the_compiler = re.search(r".*error: .*", str(error))
                cause = from_the_compiler[0] if from_the_compiler else str(error).strip().partition("\n")[0]
                tqdm.write(f"{method.__name__} goes on {'in pieces' if ways else 'eagerly'}, which is slower: {cause}")
                with suppress(AttributeError):  # In pieces, a traced backward() would lose its gradients.
                    torch._dynamo.config.trace_autograd_ops = False
        return method(agent, *tensors)

    return call


def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Room for replay, if it fits the machine and the limit of any job or container (a cgroup) that we are in."""
    need, limits = math.prod(shape) * np.dtype(dtype).itemsize, [psutil.virtual_memory().total]
    for group in re.findall(r":/(.*)", Path("/proc/self/cgroup").read_text()) if sys.platform == "linux" else []:
        for folder in Path(group), *Path(group).parents:
            for name in f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes":
                with suppress(OSError, ValueError):
                    limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    if need > min(limits) - 6e8:  # The rest of a run takes 0.6 GB.
        raise Refusal(f"replay needs {need / 1e9:,.1f} GB, and there is {min(limits) / 1e9:.1f}. Lower --buffer-size.")
    return np.zeros(shape, dtype)


def open_env(args: Args, render_mode: str | None, **options: Any) -> gym.Env:
    """gym.make, except that a retired id runs today's version."""
    sources(args)  # This imports the user's module, which registers its ids.
    env_id = args.env_id.strip().rpartition(":")[2]
    versions = [id_ for id_ in gym.registry if id_.partition("-v")[0] == env_id.partition("-v")[0]]
    live = [id_ for id_ in versions if "_raise_" not in str(gym.spec(id_).entry_point)]  # MuJoCo's old ids raise.
    spec = gym.spec(live[-1] if live and env_id not in live and env_id < live[-1] else env_id)
    if "mujoco" in str(spec.entry_point):  # Left alone, it writes MUJOCO_LOG.TXT at every make.
        import_module("mujoco").set_mju_user_warning(lambda text: None if "deprecated" in text else print(text))
    if "frameskip" in options and "ale_py" not in str(spec.entry_point):
        raise Refusal(f"{spec.id} is no Atari game: use dqn_lunar.py, or for a Box of actions td3_continuous.py.")
    if "box2d" in str(spec.entry_point) and not find_spec("Box2D"):
        raise Refusal(f"{spec.id} requires Box2D. With g++ installed, run: {BOX2D_INSTALL_COMMAND}")
    options |= args.env_kwargs | ({"render_mode": render_mode} if render_mode else {})
    try:
        return gym.make(spec, **options)
    except TypeError as error:
        if "argument" in str(error):  # It is about --env-kwargs, and not a bug in the environment.
            raise Refusal(error) from None
        raise


def sources(args: Args) -> dict[str, bytes]:
    """The code that a run's numbers come from: this script, and the module or package of a user's environment."""
    files = {"script.py": SOURCE}
    if name := args.env_id.strip().rpartition(":")[0]:
        if "" not in sys.path:  # An installed command does not look in the working folder by itself.
            sys.path.append("")
        sys.path.insert(0, "")  # An edited gridworld.py there beats the installed one.
        module = Path(str(import_module(name.removesuffix(".py").strip("./").replace("/", ".")).__file__))
        sys.path.remove("")  # Left first, a stray html.py there would hide a library.
        for path in sorted(module.parent.rglob("*.py")) if module.stem == "__init__" else [module]:
            files[f"environment/{path.relative_to(module.parent).as_posix()}"] = path.read_bytes()
    return files


def wrappers(env: gym.Env) -> dict[str, Any]:
    """The innermost first, by name: "TimeLimit 0", and "TimeLimit 1" if there is a second."""
    if not isinstance(env, gym.Wrapper):
        return {}
    inner = wrappers(env.env)
    return inner | {f"{type(env).__name__} {sum(type(other) is type(env) for other in inner.values())}": env}


def statistics(env: gym.Env) -> dict[str, Any]:
    """A copy of the numbers that wrappers keep, such as NormalizeObservation's running mean."""
    kinds = int | float | np.generic | np.ndarray | Tensor | nn.Module | gym.wrappers.utils.RunningMeanStd
    kept = {}
    for name, wrapper in wrappers(env).items():
        kept[name] = {key: x for key, x in vars(wrapper).items() if isinstance(x, kinds) and type(x) is not bool}
    return copy.deepcopy(snapshot(kept))


class Task(gym.Wrapper):
    """The task as its user sees it: its return is the one that is logged. Wrappers outside it serve the learner."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if normaliser := wrappers(env).get("NormalizeReward 0"):  # The true reward lies beneath it.
            normaliser.env = Task(normaliser.env)

    def reset(self, **options: Any) -> Any:
        self.total = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(finite("the action", action))
        reward = np.asarray(finite("the reward", reward), float).item()
        self.total += reward
        return obs, reward, terminated, truncated, {"true_return": self.total} | info  # An inner Task's total wins.


class Episodes(gym.Wrapper):
    """The episode in progress, t steps old. Simulators do not pickle, so its state is a seed and the actions since."""

    def __init__(self, env: gym.Env, seed: int, steps_per_seed: int = 1) -> None:
        super().__init__(env)
        self.run_seed, self.steps_per_seed = seed, steps_per_seed
        self.reseed(0)
        if self.obs.shape != env.observation_space.shape:
            raise Refusal(f"an observation has size {self.obs.shape}, but its space has {env.observation_space.shape}.")

    def reseed(self, step: int) -> None:
        seed = int(np.random.default_rng([self.run_seed, 2, step]).integers(2**31, 2**32))  # above evaluation's seeds
        random.seed(seed)  # Some environments draw from these two.
        np.random.seed(seed)
        game: Any = self.unwrapped
        if type(game).__name__ in ("BipedalWalker", "CarRacing"):  # Their physics remembers earlier episodes.
            game._destroy()
            game.world = type(game.world)(game.world.gravity)
        self.start: dict[str, Any] = {"step": step, "wrappers": statistics(self.env)}
        self.actions: list[Any] = []
        self.obs, self.t = self.env.reset(seed=seed)[0], 0

    def next_episode(self, may_reseed: bool = True) -> None:
        if may_reseed and len(self.actions) >= self.steps_per_seed:
            self.reseed(self.start["step"] + len(self.actions))
        else:
            self.obs, self.t = self.env.reset()[0], 0

    def step(self, action: Any) -> Any:
        self.actions.append(np.array(action, self.action_space.dtype))
        self.obs, reward, terminated, truncated, info = self.env.step(self.actions[-1])
        self.t += 1
        return self.obs, reward, terminated, truncated, info

    def state_dict(self) -> dict[str, Any]:
        return {"start": self.start, "actions": np.array(self.actions), "obs": self.obs, "t": self.t}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if not self.replay(saved):
            self.abandon()

    def replay(self, saved: dict[str, Any]) -> bool:
        """Take the saved actions again, and tell whether they led to the same place."""
        restore(wrappers(self.env), snapshot(saved["start"]["wrappers"]))
        self.reseed(saved["start"]["step"])
        for action in saved["actions"]:
            _, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:
                self.next_episode(may_reseed=False)
        return self.t == saved["t"] and np.array_equal(self.obs, saved["obs"])

    def abandon(self) -> None:
        tqdm.write("The episode in progress did not replay the same, so the run goes on from a new episode.")
        self.reseed(self.start["step"] + len(self.actions))

    @contextmanager
    def set_aside(self, args: Args) -> Iterator[None]:
        """Make room for another instance of the environment, and put the episode back afterwards."""
        try:
            stand_in = Episodes(make_env(args), args.seed)
        except Exception:  # Some simulators allow one instance at a time.
            self.env.close()
            yield
            self.env = make_env(args)
            return self.load_state_dict(self.state_dict())
        with stand_in:
            yield
            # If instances share one world, this puts it back. An endless episode would take ever longer.
            if self.t <= 10_000 and not stand_in.replay(self.state_dict()):
                self.abandon()


def plain(x: Any) -> bool:
    return all(map(plain, x)) if type(x) in (tuple, set) else x is None or type(x) in (bool, int, float, str, bytes)


def snapshot(x: Any, name: str = "state") -> Any:
    """All that x holds, as tensors and plain data, which torch.load takes with weights_only=True."""
    if isinstance(x, nn.Module):  # A run that has diverged must not overwrite its last good checkpoint.
        finite(f"a weight of {name}", sum(p.sum().item() for p in x.parameters()))
    if getters := [getattr(x, getter) for getter in STATE_METHODS if hasattr(x, getter)]:
        return snapshot(getters[0](), name)
    if plain(x) or isinstance(x, Tensor):
        return x.detach().cpu() if isinstance(x, Tensor) else x
    if isinstance(x, np.random.Generator):
        return snapshot(x.bit_generator.state)
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf":
        return {"ndarray": torch.from_numpy(np.asarray(x, order="C"))}
    if isinstance(x, tuple | MutableSequence):
        return (tuple if isinstance(x, tuple) else list)(snapshot(item, name) for item in x)
    if isinstance(x, dict) and all(map(plain, x)):
        return {key: snapshot(value, f"{name}.{key}") for key, value in x.items()}
    if isinstance(x, dict) or not hasattr(x, "__dict__"):
        raise Refusal(f"{name} cannot be saved. Keep it as networks, tensors, arrays, generators or plain data.")
    fields = {key: value for key, value in vars(x).items() if not isinstance(value, Args | torch.device | gym.Space)}
    for key, table in fields.items():
        if isinstance(x, ReplayBuffer) and isinstance(table, np.ndarray) and table.shape[:1] == (x.capacity,):
            fields[key] = {"filled rows": torch.from_numpy(table[: x.added])}
    return snapshot(fields, name)


def restore(x: Any, saved: Any) -> Any:
    """Put a snapshot back into x, in place where it can, and return the result."""
    if setters := [getattr(x, setter) for setter in STATE_METHODS.values() if hasattr(x, setter)]:
        setters[0](restore(None, saved))
    elif isinstance(x, np.random.Generator):
        x.bit_generator.state = restore(None, saved)
    elif isinstance(x, Tensor) and isinstance(saved, Tensor):
        x.data = saved.to(x.device, copy=True)
    elif isinstance(saved, list | tuple):
        items = [restore(item, value) for item, value in zip_longest(list(x or ())[: len(saved)], saved)]
        return type(x)(items, x.maxlen) if hasattr(x, "maxlen") else type(saved)(items)
    elif not isinstance(saved, dict):
        return copy.deepcopy(saved)
    elif "ndarray" in saved:
        return saved["ndarray"].numpy().copy()[()]  # [()] makes a scalar of an array with no axes
    elif "filled rows" in saved:
        x[: len(saved["filled rows"])] = saved["filled rows"].numpy()
    else:
        x = {} if x is None else x
        fields = x if isinstance(x, dict) else vars(x)
        fields.update({key: restore(fields.get(key), value) for key, value in saved.items()})
    return x


def write(path: Path, content: dict[str, Any]) -> None:
    """Write JSON or tensors under another name first, so that a kill or a full disk spoils nothing."""
    with path.with_suffix(".partial").open("wb") as file:
        if path.suffix == ".json":
            file.write(json.dumps(content, indent=2).encode())
        else:
            torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def load(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # torch.load checks no checksums.
        saved = {} if archive.testzip() else torch.load(path, weights_only=True, mmap=True)
    if saved.get("run_id") != config["run_id"]:
        raise Refusal(f"{path} is damaged, or belongs to another run.")
    if config["script_hash"] != digest(SOURCE):
        print(f"The script has changed since this run began. The original is {path.with_name('script.py')}")
    return saved


def stored_run(path: str | Path, wanted: Args | None = None, *may_differ: str) -> tuple[Path, dict[str, Any], Args]:
    """A run's folder, config and flags. Refused if the flags that are wanted now would make it another experiment."""
    folder = Path(os.path.dirname(path) if os.path.isfile(path) else path).expanduser()
    config = json.loads((folder / "config.json").read_bytes())
    ours = SCRIPT.name in (config["script"], "script.py") or config["script_hash"] == digest(SOURCE)
    if not ours or config["format"] > FORMAT:
        raise Refusal(f"that run was made by {config['script']}, in format {config['format']}. Use its script.py.")
    flags = EARLIER_FLAGS | config["args"]
    args = Args(**{name: x for name, x in flags.items() if name in Args.__annotations__})
    for name, value in vars(wanted or args).items():
        if name not in {*FREE_FLAGS, *may_differ} and value != getattr(args, name):
            raise Refusal(f"--{name.replace('_', '-')} is {getattr(args, name)} in that run. Drop it, or start anew.")
    return folder, config, args


def digest(x: Any) -> str:
    return hashlib.sha256(x if isinstance(x, bytes) else repr(x).encode()).hexdigest()


def frozen_env(args: Args, saved: dict[str, Any], render_mode: str | None = None) -> gym.Env:
    """A new environment, whose wrappers keep to the saved statistics, and whose episodes end."""
    env = make_env(args, render_mode)
    if lost := [name for name, numbers in saved.items() if numbers and name not in wrappers(env)]:
        raise Refusal(f"that run had the wrappers {lost}, which make_env now lacks. Use the run's script.py.")
    restore(wrappers(env), saved)
    for wrapper in wrappers(env).values():
        wrapper.update_running_mean = False
    return env if hasattr(env.unwrapped, "ale") or "TimeLimit 0" in wrappers(env) else TimeLimit(env, 10_000)


class Watched(gym.Wrapper):
    """An environment that adds each frame to a film, if it has one, and that gives up once the run is to stop."""

    def __init__(self, env: gym.Env, stop: Callable[[], bool], film: Any = None) -> None:
        super().__init__(env)
        self.stop, self.film = stop, film

    def step(self, action: Any) -> Any:
        if self.stop():
            raise InterruptedError
        if self.film:
            self.film.append_data(self.env.render())
        return self.env.step(action)


def play(args: Args, agent: Agent, saved: dict, seed: list[int], video: Path | None, stop: Callable[[], bool]) -> Any:
    """An evaluation's returns and figures. Its first episode is then filmed anew, so that drawing changes neither."""
    with frozen_env(args, saved) as env:
        returns, bias = evaluate(args, agent, Watched(env, stop), np.random.default_rng(seed))
    if video:
        video.parent.mkdir(exist_ok=True)
        with frozen_env(args, saved, "rgb_array") as env:
            with suppress(AttributeError):  # Without a GPU, MuJoCo's shadows and smoothing take most of a film's time.
                quality = env.get_wrapper_attr("model").vis.quality
                quality.shadowsize = quality.offsamples = 0
            fps = env.metadata.get("render_fps", 30)
            with imageio.get_writer(video, fps=fps, codec="libx264", macro_block_size=2) as film:
                evaluate(replace(args, eval_episodes=1), agent, Watched(env, stop, film), np.random.default_rng(seed))
    return returns, {"mean_return": np.mean(returns), "std_return": np.std(returns), "q_bias": finite("Q", bias)}


class Run(ExitStack):
    """A run's folder: its settings, curves, checkpoint and result."""

    def __init__(self, args: Args, state: Callable[[], dict[str, Any]]) -> None:
        super().__init__()
        self.args, self.first_args, self.state, self.stop_signal = args, replace(args), state, 0
        if loose := [name for name, x in state().items() if not hasattr(x, "__dict__")]:
            raise Refusal(f"a resumed run could not put {loose} back. Keep numbers, lists and arrays on the agent.")
        self.generators = {"python": random, "numpy": np.random, "torch": torch.default_generator}
        if on_gpu(args):
            self.generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        self.record: dict[str, Any] = {"seconds": 0.0, "returns": [], "reported": {}, "latest": {}, "evaluated_at": 0}

    def start_or_resume(self) -> int:
        """Make a run folder, or with --resume load one. Returns the number of steps that are done."""
        with suppress(ValueError):  # Only the main thread hears signals.
            for number in STOP_SIGNALS:
                before = signal.signal(number, self.on_signal)
                self.callback(signal.signal, number, before)
        step = self.reopen(self.args.resume) if self.args.resume else self.create()
        self.write_config(step)
        vars(self.args).update(self.record.get("flags that the loop changed", {}))
        self.started = time.monotonic() - self.record["seconds"]
        self.planned_steps = self.config["planned_steps"]  # An extended run's schedules keep their first length.
        self.log_frequency = 100 if self.planned_steps <= 100_000 else 1_000
        self.writer = self.enter_context(SummaryWriter(self.folder, purge_step=step + 1))
        self.wandb = self.open_wandb() if self.args.track else None
        torch.set_flush_denormal(True)  # Adam's averages decay into denormals, which are slow.
        self.callback(torch.set_flush_denormal, False)
        print("Training on {device} in {precision},".format_map(self.config), f"from step {step:,}, in {self.folder}")
        self.bar = self.enter_context(tqdm(initial=step, total=self.args.total_timesteps, unit="step", disable=None))
        if step == 0:
            self.checkpoint(step)
        elif self.due(step, self.args.eval_frequency):  # The run may have been stopped in the middle of it.
            self.evaluate(step)
        return step

    def create(self) -> int:
        args, env_id = self.args, self.state()["env"].unwrapped.spec.id
        if not args.env_id.strip().endswith(env_id):
            print(f"{args.env_id} is not a current id: running {env_id}.")
        name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "-", f"{env_id}__{args.exp_name}__{args.seed}")
        for now in count(int(time.time())):
            self.folder = args.runs_dir.expanduser() / f"{name}__{now}"
            with suppress(FileExistsError):  # A twin run has taken this second.
                self.folder.mkdir(parents=True)
                break
        self.enter_context(filelock.FileLock(self.folder / ".lock"))
        self.config: dict[str, Any] = {"format": FORMAT, "run_id": os.urandom(16).hex(), "script": SCRIPT.name}
        self.config.update(script_hash=digest(SOURCE), code=[], env_id=env_id, planned_steps=args.total_timesteps)
        return 0

    def reopen(self, path: Path) -> int:
        self.folder, self.config, _ = stored_run(path, self.args, "total_timesteps")
        self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
        if not (self.folder / "checkpoint.pt").exists():
            raise Refusal(f"{self.folder} has no checkpoint.pt. A finished run has one only with --keep-checkpoint.")
        if self.config["format"] < FORMAT:
            raise Refusal(f"that run has an older format. First run: python upgrade.py {shlex.quote(str(self.folder))}")
        saved = load(self.folder / "checkpoint.pt", self.config)
        least = saved["step"] + 1 if (self.folder / "result.json").exists() else saved["step"]
        if self.args.total_timesteps < least:
            raise Refusal(f"that run has made {saved['step']} steps already: give --total-timesteps {least} or more.")
        restore(self.state() | {"record": self.record, "generators": self.generators}, saved["state"])
        (self.folder / "result.json").unlink(missing_ok=True)
        time.sleep(1)  # TensorBoard orders event files by the second in their names.
        return saved["step"]

    def write_config(self, step: int) -> None:
        config, agent, files = self.config, self.state()["agent"], sources(self.args)
        if not config["code"] or config["code"][-1]["hash"] != digest(files):
            place = self.folder / f"code-{digest(files)[:6]}" if config["code"] else self.folder
            for name, text in files.items():
                (place / name).parent.mkdir(parents=True, exist_ok=True)
                (place / name).write_bytes(text)
            config["code"].append({"hash": digest(files), "from_step": step})
        flags = asdict(replace(self.args, resume=None))
        config["args"] = json.loads(json.dumps(flags, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))
        setting = {k: x for k, x in config["args"].items() if k not in FREE_FLAGS | {"seed", "exp_name", "env_id"}}
        config["changed"] = {k: x for k, x in setting.items() if flags[k] != getattr(Args(), k)}
        name = re.sub(r"[_-](seed|s)?_?\d+$", "", self.args.exp_name)  # A seed that ends the name does not count.
        identity = json.dumps([name, setting, config["code"], config["planned_steps"]], sort_keys=True)
        config["group"] = f"{config['env_id']} {name}"[:110] + f" {digest(identity)[:6]}"
        layers = nn.ModuleList(x for x in vars(agent).values() if isinstance(x, nn.Module)).modules()
        config["precision"] = "bf16" if any(getattr(layer, "bf16", False) for layer in layers) else "fp32"
        libraries = sorted(sys.modules.keys() & {"torch", "gymnasium", "numpy", "ale_py", "mujoco", "Box2D"})
        config.update(device=str(agent.device), versions={x.lower(): sys.modules[x].__version__ for x in libraries})
        write(self.folder / "config.json", config)

    def open_wandb(self) -> Any:
        wandb, config, folder = import_module("wandb"), self.config, self.folder.absolute()  # The import is slow.
        if not wandb.run:  # A run that the caller has opened is the caller's to close.
            names = {"id": config["run_id"], "name": folder.name, "group": config["group"], "config": config["args"]}
            wandb.init(self.args.wandb_entity, self.args.wandb_project_name, folder, resume="allow", **names)
            self.push(lambda error, *_: wandb.finish(exit_code=1 if error else 0))
            wandb.save(folder / "script.py", base_path=folder, policy="now", glob=False)
        wandb.define_metric("*", step_metric="global_step")
        return wandb

    def on_signal(self, number: int, _frame: object) -> None:
        if number == self.stop_signal == signal.SIGINT:  # A second Ctrl-C stops at once.
            raise KeyboardInterrupt
        self.stop_signal = number

    def due(self, step: int, frequency: int) -> bool:
        return step == self.args.total_timesteps or (frequency > 0 and step % frequency == 0)

    def report(self, figures: Figures) -> None:
        """Keep the newest value of each figure, so that a GPU is waited for only when they are logged."""
        self.record["reported"].update(figures)

    def log(self, step: int, figures: Figures) -> None:
        figures = {tag: torch.as_tensor(x, dtype=torch.float64).mean().item() for tag, x in figures.items()}
        self.record["latest"].update(figures)
        for tag, value in figures.items():
            self.writer.add_scalar(tag, finite(f"{tag} at step {step}", value), step)
        if self.wandb:
            self.wandb.log(figures | {"global_step": step})

    def log_episode(self, step: int, score: float, length: int) -> None:
        returns = self.record["returns"] = [*self.record["returns"][-99:], score]
        mean = sum(returns) / len(returns)
        figures = {"charts/episodic_return": score, "charts/episodic_length": length, "charts/mean_return_100": mean}
        if len(returns) == 100:  # Or one lucky first episode would stand as the best.
            figures["charts/best_mean_return"] = max(mean, self.record["latest"].get("charts/best_mean_return", mean))
        self.log(step, figures)
        self.bar.set_postfix_str(f"return {mean:.1f}", refresh=False)

    def log_reports(self, step: int) -> None:
        seconds, total = time.monotonic() - self.started, self.args.total_timesteps
        self.log(step, self.record["reported"] | {"charts/SPS": step / seconds})
        self.record["reported"].clear()
        self.bar.update(step - self.bar.n)
        if self.bar.disable and step % (1_000 * max(1, total // 20_000)) == 0:  # A log file gets lines, not a bar.
            meter = tqdm.format_meter(step, total, seconds, 0, unit="step", postfix=getattr(self.bar, "postfix", None))
            print(f"step {step:,}: {meter}", flush=True)

    def evaluate(self, step: int) -> None:
        """Save the model, and evaluate it in such a way that training cannot tell."""
        args, env, agent = self.args, self.state()["env"], self.state()["agent"]
        if args.save_model:
            model = {name: x for name, x in snapshot(agent, "agent").items() if not name.endswith("optimizer")}
            self.save("model.pt", step, state=model, wrappers=statistics(env.env))
        if self.record["evaluated_at"] == step:
            return
        film = step == args.total_timesteps or (step // args.eval_frequency).bit_count() == 1  # a power of two
        video = self.folder / "videos" / f"step-{step}.mp4" if film and args.capture_video else None
        generators, seed = snapshot(self.generators), [args.seed, 3, step]  # 0, 1 and 2 seed the parts of training.
        with env.set_aside(args), suppress(InterruptedError):
            _, figures = play(args, agent, statistics(env.env), seed, video, lambda: self.stop_signal > 0)
            self.log(step, {f"eval/{name}": value for name, value in figures.items()})
            self.record["evaluated_at"] = step
            if video and self.wandb:
                self.wandb.log({"video": self.wandb.Video(str(video), format="mp4"), "global_step": step})
        restore(self.generators, generators)
        if self.stop_signal:
            self.checkpoint(step)

    def save(self, name: str, step: int, **content: Any) -> None:
        write(self.folder / name, {"format": FORMAT, "run_id": self.config["run_id"], "step": step} | content)

    def checkpoint(self, step: int) -> None:
        """Save all that an exact resume needs. Then stop, if Ctrl-C or SIGTERM has asked for that."""
        self.writer.flush()
        self.record["seconds"] = time.monotonic() - self.started
        changed = {name: x for name, x in vars(self.args).items() if x != getattr(self.first_args, name, None)}
        self.record["flags that the loop changed"] = changed
        if step < self.args.total_timesteps or self.args.keep_checkpoint or self.stop_signal:
            state = self.state() | {"record": self.record, "generators": self.generators}
            self.save("checkpoint.pt", step, state=snapshot(state))
        if self.stop_signal:
            command = shlex.join([sys.executable, str(SCRIPT), "--resume", str(self.folder)])
            print(f"Stopped at step {step:,}. To go on: {command}")
            raise SystemExit(128 + self.stop_signal)

    def finish(self) -> None:
        latest = self.record["latest"]
        result = {"steps": self.args.total_timesteps, "seconds": round(time.monotonic() - self.started, 2)}
        result["final_mean_return_100"] = latest.get("charts/mean_return_100")
        result.update(best_mean_return=latest.get("charts/best_mean_return"), final_q_bias=latest["eval/q_bias"])
        result.update(final_eval_return=latest["eval/mean_return"], final_eval_std=latest["eval/std_return"])
        write(self.folder / "result.json", result)
        if not self.args.keep_checkpoint:
            (self.folder / "checkpoint.pt").unlink(missing_ok=True)
        if not any(tag.startswith("losses/") for tag in latest):
            print("The run ended before its first update, so it has learned nothing: see --learning-starts.")
        print("Done in {seconds} s. Evaluation: {final_eval_return:.2f} +/- {final_eval_std:.2f}".format_map(result))
        print(f"Watch it: {shlex.join([sys.executable, str(SCRIPT), '--evaluate', str(self.folder)])} --capture-video")


def load_model(folder: Path, args: Args) -> tuple[Agent, dict[str, Any]]:
    model = load(folder / "model.pt", stored_run(folder)[1])
    with make_env(args) as env, torch.random.fork_rng(devices=[]):
        agent = Agent(replace(args, compile=False), env, torch.device("cuda" if on_gpu(args) else "cpu"))
    return restore(agent, model["state"]), model


def load_policy(folder: str | Path) -> Callable[[Any], Any]:
    """A run's greedy policy: a function from an observation to an action, both as the Task in make_env has them."""
    folder, _, args = stored_run(folder)
    agent, model = load_model(folder, replace(args, cuda=False))
    with frozen_env(args, model.get("wrappers", {})) as env:
        outer = list(takewhile(lambda wrapper: not isinstance(wrapper, Task), reversed(wrappers(env).values())))
    known = gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper, gym.wrappers.NormalizeReward, TimeLimit
    for name, wrapper in wrappers(env).items():
        if wrapper in outer and not isinstance(wrapper, known):
            raise Refusal(f"a policy cannot apply {name}, which is neither an ObservationWrapper nor an ActionWrapper.")
        if wrapper not in outer and isinstance(wrapper, gym.wrappers.NormalizeObservation):
            raise Refusal("your own gym.make would normalise by new statistics. Move NormalizeObservation to make_env.")

    def policy(obs: Any) -> Any:
        for wrapper in reversed(outer):
            obs = wrapper.observation(obs) if isinstance(wrapper, gym.ObservationWrapper) else obs
        action = agent.act(obs)
        for wrapper in outer:
            action = wrapper.action(action) if isinstance(wrapper, gym.ActionWrapper) else action
        return action

    return policy


def evaluate_run(args: Args) -> list[float]:
    """Play the model of the run folder args.evaluate, on seeds that its training never saw."""
    settings = {name: x for name, x in vars(args).items() if name in ("seed", "eval_episodes", "eval_epsilon")}
    folder, _, stored = stored_run(str(args.evaluate), args, *settings)
    args, _ = prepare(replace(args, compile=False))
    agent, model = load_model(folder, args)
    settings["steps"] = model.get("step", stored.total_timesteps if (folder / "result.json").exists() else None)
    path = folder / f"evaluation-{digest([settings, sources(args)])[:6]}.json"
    video = folder / "videos" / f"{path.stem}.mp4" if args.capture_video else None
    returns, figures = play(args, agent, model.get("wrappers", {}), [args.seed, 4], video, stop=lambda: False)
    print(f"Return over {len(returns)} episodes: {figures['mean_return']:.2f} +/- {figures['std_return']:.2f}")
    write(path, settings | figures | {"returns": returns})
    print(f"Wrote {path} and {video}" if video else f"Wrote {path}")
    return returns


def as_typed(word: str) -> list[str]:
    """A W&B sweep agent writes --double_q=False and --hidden_sizes=[64, 64]."""
    flag, _, value = word.partition("=")
    default = getattr(Args, flag.removeprefix("--").replace("-", "_"), None)
    if isinstance(default, bool) and value.lower() in ("true", "false"):
        return [flag if value.lower() == "true" else flag.replace("--", "--no-")]
    return [flag, *re.findall(r"[^\[\], ]+", value)] if isinstance(default, tuple) else [word]


def parse_args(words: list[str] | None = None) -> Args:
    """The command line as Args. With --resume or --evaluate, that run's settings are the defaults."""
    registry, spec = tyro.constructors.ConstructorRegistry(), tyro.constructors.PrimitiveConstructorSpec
    whole = spec(1, "INT", lambda x: int(x[0]) if x[0].isdigit() else float(x[0]), lambda _: True, lambda x: [str(x)])
    options = spec(1, "JSON", lambda x: json.loads(x[0]), lambda _: True, lambda x: [json.dumps(x)])
    registry.primitive_rule(lambda info: {int: whole, dict[str, Any]: options}.get(info.type))  # A count may be 1e6.
    words = [part for word in (sys.argv[1:] if words is None else words) for part in as_typed(word)]
    try:
        args = tyro.cli(Args, args=words, registry=registry)
        if args.resume and args.evaluate:
            raise Refusal("give --resume or --evaluate, not both.")
        if folder := args.resume or args.evaluate:
            stored = stored_run(folder)[2]
            stored.capture_video = stored.capture_video and not args.evaluate
            args = tyro.cli(Args, args=words, registry=registry, default=stored)
    except SystemExit as stop:
        if stop.code:  # Code 0 follows --help.
            raise Refusal("a flag was refused: see above.") from None
        raise
    return args


def main() -> None:
    try:
        args = parse_args()
        command = evaluate_run if args.evaluate else train
        command(args)
    except (Refusal, OSError) as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
