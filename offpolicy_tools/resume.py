"""--resume: load a checkpoint into a new run, and replay the episodes that were in progress."""

import time
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import filelock
import gymnasium as gym
import numpy as np

from .migrations import FORMAT_VERSION, keep_originals, migrate_checkpoint, migrate_config, use_legacy_fire
from .state import load_state
from .stored_runs import StoredRun, open_run


def resume_run(script: ModuleType, run: Any) -> int:
    """Restore run from run.args.resume, and return the number of completed steps. Nothing is written on an error."""
    stored = open_run(open_run(run.args.resume).directory)
    stored.check_args(script, run.args, may_differ=["total_timesteps"])
    try:
        run.enter_context(filelock.FileLock(stored.directory / ".lock", timeout=0))
    except filelock.Timeout:
        raise gym.error.Error(f"{stored.directory} is in use by a process that is still training.") from None
    checkpoint = load_checkpoint(stored, run.args)
    stored.warn_if_changed(script)

    state, targets = checkpoint["state"], run.get_checkpoint_state()
    restore_envs(script, targets.pop("envs"), state["envs"], checkpoint["step"])
    for name in targets.keys() & state.keys():
        if load_state(targets[name], state[name], name) is not targets[name]:
            raise gym.error.Error(
                f"get_checkpoint_state()[{name!r}] has type {type(targets[name]).__name__}, "
                "which cannot be restored in place. Store it as an attribute of Agent."
            )
    load_state(run.generators, state["generators"])
    load_state(vars(run), state["logger_state"])
    load_state(vars(run.args), state["modified_args"])
    if (best_path := stored.directory / "best_model.pt").exists():  # After a crash, it can be newer than checkpoint.pt.
        run.best_evaluation = stored.load_file(best_path)["evaluation"]

    if stored.config["format"] < FORMAT_VERSION:
        keep_originals(stored.directory, stored.config["format"])
    run.directory, run.config = stored.directory, migrate_config(stored.config, script.ALGORITHM)
    (stored.directory / "result.json").unlink(missing_ok=True)
    time.sleep(1)  # TensorBoard orders event files by the second in their names.
    return checkpoint["step"]


def load_checkpoint(stored: StoredRun, args: Any) -> dict[str, Any]:
    path = stored.directory / "checkpoint.pt"
    if not path.exists():
        raise gym.error.Error(f"{stored.directory} has no checkpoint.pt. A finished run needs --keep-checkpoint.")
    checkpoint = migrate_checkpoint(stored.load_file(path), stored.directory)
    step = checkpoint["step"]
    is_finished = (stored.directory / "result.json").exists()
    minimum = step + 1 if is_finished else step - args.num_envs + 1  # The last vector step may overshoot.
    if args.total_timesteps < minimum:
        raise gym.error.Error(f"that run has completed {step} steps: give --total-timesteps {minimum} or more.")
    return checkpoint


def restore_envs(script: ModuleType, envs: Any, saved: dict[str, Any], step: int) -> None:
    envs.restart_episodes(step)
    if not (saved and hasattr(envs, "histories")):
        print("ALE's native vector environment cannot restore games in progress, so new games start.")
        return
    observations = [replay_actions(script, envs, index, history) for index, history in enumerate(saved["histories"])]
    envs.obs, envs.episode_step = load_state(None, saved["obs"]), load_state(None, saved["episode_step"])
    if not np.array_equal(observations, envs.obs):
        print("Replaying the episodes in progress gave different observations, so new episodes start.")
        envs.restart_episodes(step)


def replay_actions(script: ModuleType, envs: Any, index: int, history: dict[str, Any]) -> np.ndarray:
    """Repeat one environment's seeded reset and its actions since, and return the last observation."""
    env, actions = envs.envs[index], list(load_state(None, history["actions"]))
    wrappers = script.get_wrappers(env)
    legacy_action_count = history.get("legacy_action_count")
    load_state(wrappers, history["wrappers"])
    with ExitStack() as legacy_context:
        if legacy_action_count is not None and "LifeLossWrapper 0" in wrappers:
            legacy_context.enter_context(use_legacy_fire(wrappers["LifeLossWrapper 0"]))
        envs.reset_envs(np.arange(envs.num_envs) == index, {index: history["seed_key"]})
        obs = envs.obs[index]
        for action_index, action in enumerate(actions):
            if action_index == legacy_action_count:
                legacy_context.close()
            obs, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                obs, _ = env.reset()
    envs.histories[index].update(actions=actions, legacy_action_count=legacy_action_count)
    return np.asarray(obs, envs.obs.dtype)
