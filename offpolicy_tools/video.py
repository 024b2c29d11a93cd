"""--capture-video and --render. Both repeat an evaluation from its seed, so rendering cannot change its returns."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import imageio
import numpy as np

StepHook = Callable[[Any], Any]  # Is called with each action, and returns it.


class WindowClosedError(Exception):
    """The user closed the --render window."""


def check_rendering(script: ModuleType, args: Any) -> None:
    """Fail before training, and not at the first evaluation, if the environment cannot be rendered."""
    if args.render and sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        raise gym.error.Error("--render requires a display, but DISPLAY is not set. Use --capture-video.")
    os.environ.setdefault("MUJOCO_GL", "egl" if sys.platform == "linux" else "glfw")  # EGL needs no display.
    with suppress(ImportError):  # Loading Triton's LLVM after Mesa's segfaults, and a later torch.compile loads it.
        import_module("triton")
    with script.make_env(args, "rgb_array") as env:
        env.reset(seed=0)
        if np.ndim(env.render()) < 2:
            raise gym.error.Error(f"{args.env_id} returns no image for render_mode='rgb_array'.")


def show_evaluation(
    script: ModuleType, run: Any, step: int, wrapper_state: dict[str, Any], seed: list[int], step_hook: StepHook
) -> None:
    """Record or show the first episode of an evaluation during training."""
    args, agent = replace(run.args, eval_episodes=1), run.get_checkpoint_state()["agent"]
    is_video_due = step >= args.total_timesteps or (step // args.eval_frequency).bit_count() == 1  # a power of two
    if args.capture_video and is_video_due:
        path = run.directory / "videos" / f"step-{step}.mp4"
        record_video(script, args, agent, wrapper_state, seed, path, step_hook)
        if run.wandb:
            run.wandb.log({"video": run.wandb.Video(str(path), format="mp4"), "global_step": step})
    if args.render:
        show_window(script, args, agent, wrapper_state, seed, step_hook)


def make_rendering_env(script: ModuleType, args: Any, wrapper_state: dict[str, Any], step_hook: StepHook) -> gym.Env:
    env = script.make_eval_env(args, wrapper_state, "rgb_array")
    with suppress(AttributeError):  # Without a GPU, MuJoCo's shadows and antialiasing take most of the time.
        quality = env.get_wrapper_attr("model").vis.quality
        quality.shadowsize = quality.offsamples = 0
    return gym.wrappers.TransformAction(env, step_hook, None)


def record_video(
    script: ModuleType,
    args: Any,
    agent: Any,
    wrapper_state: dict[str, Any],
    seed: list[int],
    path: Path,
    step_hook: StepHook = lambda action: action,
) -> None:
    """Stream one episode to an H.264 file."""
    path.parent.mkdir(exist_ok=True)
    with make_rendering_env(script, args, wrapper_state, step_hook) as env:
        fps = env.metadata.get("render_fps", 30)
        with imageio.get_writer(path, fps=fps, codec="libx264", macro_block_size=2) as writer:

            def append_frame(action: Any) -> Any:
                writer.append_data(env.render())
                return action

            recorded_env: gym.Env = gym.wrappers.TransformAction(env, append_frame, None)
            script.evaluate(replace(args, eval_episodes=1), agent, recorded_env, np.random.default_rng(seed))


def show_window(
    script: ModuleType,
    args: Any,
    agent: Any,
    wrapper_state: dict[str, Any],
    seed: list[int],
    step_hook: StepHook = lambda action: action,
) -> None:
    """Show args.eval_episodes episodes in real time, or until the window is closed."""
    os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")  # SDL's OpenGL context conflicts with MuJoCo's.
    pygame = import_module("pygame")

    def raise_if_closed(action: Any) -> Any:
        if pygame.event.get(pygame.QUIT):
            raise WindowClosedError
        return step_hook(action)

    env = make_rendering_env(script, args, wrapper_state, raise_if_closed)
    env.metadata = {"render_fps": 30} | env.metadata
    with gym.wrappers.HumanRendering(env) as window_env, suppress(WindowClosedError):
        script.evaluate(args, agent, window_env, np.random.default_rng(seed))
