"""Conversion of stored formats 1 and 2 to the current one. It happens in memory, each time that a file is read."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

State = dict[str, Any]

FORMAT_VERSION = 3
# What a stored run did, where its config lacks one of today's flags.
LEGACY_DEFAULTS = {
    "network": "nature",
    "screen_size": 84,
    "reward_shape": "clip",
    "life_loss": False,
    "learning_rate_decay": 0,
    "num_envs": 1,
    "scale_images": False,
}
ADAM_KEYS = {"means": "exp_avgs", "squares": "exp_avg_sqs", "steps": "step_count"}
LOGGER_KEYS = {"evaluated_at": "evaluated_step", "seconds": "elapsed_seconds", "latest": "latest_metrics"}
WRAPPER_NAMES = {"Task": "RecordRawReturn", "Lives": "LifeLossWrapper"}
WRAPPER_KEYS = {"Task": {"total": "raw_return"}, "Lives": {"presses": "fire_step_count"}}


def rename_keys(state: State, new_names: dict[str, str]) -> State:
    return {new_names.get(key, key): value for key, value in state.items()}


def keep_originals(directory: Path, format_version: int) -> None:
    """Copy the files that a resumed run will overwrite to NAME.format<version>."""
    for name in "checkpoint.pt", "model.pt", "result.json", "config.json":
        backup_path = directory / f"{name}.format{format_version}"
        if (directory / name).exists() and not backup_path.exists():
            shutil.copyfile(directory / name, directory / "backup.partial").replace(backup_path)


def migrate_config(config: State, algorithm: str) -> State:
    added = {"code": [{"hash": config["script_hash"], "from_step": 0}], "algorithm": algorithm}
    return added | config | {"format": FORMAT_VERSION}


def migrate_model(model: State) -> State:
    if model["format"] == FORMAT_VERSION:
        return model
    return model | {"state": migrate_agent(model["state"]), "wrappers": migrate_wrappers(model.get("wrappers", {}))}


def migrate_checkpoint(checkpoint: State, directory: Path) -> State:
    if checkpoint["format"] == 1:
        checkpoint = migrate_checkpoint_from_1(checkpoint, directory)
    if checkpoint["format"] == 2:
        checkpoint = migrate_checkpoint_from_2(checkpoint)
    return checkpoint


def migrate_checkpoint_from_1(checkpoint: State, directory: Path) -> State:
    old = checkpoint["state"]
    is_dqn = "q_network" in old["agent"]
    flat_actions = old["env"]["actions"]  # one list of floats
    actions = flat_actions.long() if is_dqn else flat_actions.float().reshape(-1, old["buffer"]["widths"][1])
    step = old["env"]["seeded_at"] + len(actions)
    obs, episode_step, _ = old["env"]["seen"]
    env = {"start": {"step": old["env"]["seeded_at"], "wrappers": {}}, "t": episode_step}
    env |= {"actions": {"ndarray": actions}, "obs": {"ndarray": obs}}

    # Adam had one step count per parameter.
    agent = {key: x | {"steps": x["steps"][0]} if key.endswith("optimizer") else x for key, x in old["agent"].items()}

    # Each table was a list of chunks, and there were no priorities.
    tables = {}
    for key, value in old["buffer"].items():
        if isinstance(value, list) and value and all(isinstance(x, dict) and "ndarray" in x for x in value):
            tables[key] = torch.cat([chunk["ndarray"] for chunk in value])
    if is_dqn:
        tables["priority"] = (tables["ahead"] > 0).float() if "ahead" in tables else torch.ones(len(tables["rows"]))
    buffer = old["buffer"] | {key: {"filled rows": table} for key, table in tables.items()}

    record = {"seconds": old["log"]["seconds"], "returns": old["log"]["returns"], "reported": old["log"]["pending"]}
    state = {"env": env, "agent": agent, "buffer": buffer, "record": record | read_latest_metrics(directory, step)}
    state["generators"] = {key: value for key, value in old["generators"].items() if value is not None}
    return checkpoint | {"format": 2, "step": step, "state": state}


def read_latest_metrics(directory: Path, step: int) -> State:
    """Format 1 did not store them, and its best mean return included windows of fewer than 100 episodes."""
    events = EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()
    curves = {tag: [x for x in events.Scalars(tag) if x.step <= step] for tag in events.Tags()["scalars"]}
    latest = {tag: curve[-1].value for tag, curve in curves.items() if curve and tag != "charts/best_mean_return"}
    if full_windows := curves.get("charts/mean_return_100", [])[99:]:
        latest["charts/best_mean_return"] = max(point.value for point in full_windows)
    return {"latest": latest, "evaluated_at": max((x.step for x in curves.get("eval/mean_return", [])), default=0)}


def migrate_checkpoint_from_2(checkpoint: State) -> State:
    state = dict(checkpoint["state"])
    env, record = state.pop("env"), dict(state.pop("record"))
    history = {"seed_key": env["start"]["step"], "wrappers": migrate_wrappers(env["start"]["wrappers"])}
    history |= {"actions": env["actions"], "legacy_action_count": len(env["actions"]["ndarray"])}
    state["envs"] = {
        "histories": [history],
        "obs": {"ndarray": env["obs"]["ndarray"][None]},
        "episode_step": {"ndarray": torch.tensor([env["t"]])},
    }
    state["modified_args"] = record.pop("flags that the loop changed", {})
    state["logger_state"] = rename_keys(record, LOGGER_KEYS)
    state["agent"], state["buffer"] = migrate_agent(state["agent"]), migrate_buffer(state["buffer"])
    return checkpoint | {"format": 3, "state": state}


def migrate_agent(old_agent: State) -> State:
    agent = rename_keys(old_agent, {"needs_background": "needs_mean_frame"})
    agent.pop("fast_predict", None)
    for key, value in agent.items():
        if key.endswith("optimizer"):
            agent[key] = rename_keys(value, ADAM_KEYS)
        elif key in ("q_network", "target_network"):
            agent[key] = rename_keys(value, {"background": "mean_frame"})
    return agent


def migrate_buffer(old_buffer: State) -> State:
    buffer = rename_keys(old_buffer, {"added": "insert_count", "behind": "history_length"})
    for key, value in buffer.items():
        if isinstance(value, dict) and "filled rows" in value:
            buffer[key] = {"rows": value["filled rows"]}
    for key in "picks", "top_priority":  # Both are now derived from the next sample and from the priorities.
        buffer.pop(key, None)
    if "priority" in buffer:
        priorities = buffer.pop("priority")["rows"]
        block_count = -(-buffer["capacity"] // 64)
        values = F.pad(priorities, (0, 64 * block_count - len(priorities))).view(block_count, 64)
        buffer["priorities"] = {"values": values, "block_sums": values.sum(dim=1), "block_maxima": values.amax(dim=1)}
    if "frames" in buffer:
        columns = buffer.pop("outcome")["rows"], buffer.pop("ahead")["rows"].float()
        buffer["transitions"] = {"rows": torch.column_stack(columns)}
        buffer["newest_slots"] = {"ndarray": torch.tensor([buffer["insert_count"] - 1])}
    return buffer


def migrate_wrappers(old_wrappers: State) -> State:
    wrappers = {}
    for name, state in old_wrappers.items():
        class_name, index = name.split()
        new_name = f"{WRAPPER_NAMES.get(class_name, class_name)} {index}"
        wrappers[new_name] = rename_keys(state, WRAPPER_KEYS.get(class_name, {}))
    return wrappers


@contextmanager
def use_legacy_fire(wrapper: Any) -> Iterator[None]:
    """Make a LifeLossWrapper replay actions of format 2, where FIRE took extra steps inside one agent step."""
    current_reset, current_step = wrapper.reset, wrapper.step

    def press_fire(obs: Any, *rest: Any) -> tuple[Any, ...]:
        while wrapper.fire_steps_left > 0:
            obs, *rest = current_step(0)  # type: ignore[assignment]  # The wrapper replaces the action with FIRE.
        return obs, *rest

    def reset(**kwargs: Any) -> tuple[Any, ...]:
        obs, *_, info = press_fire(*current_reset(**kwargs))
        return obs, info

    wrapper.reset, wrapper.step = reset, lambda action: press_fire(*current_step(action))
    try:
        yield
    finally:
        del wrapper.reset, wrapper.step
