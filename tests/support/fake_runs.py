"""Synthetic run directories with known scores, for the tests of plots and sweeps."""

import hashlib
import json
import uuid
from pathlib import Path

import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from plots.__main__ import main
from plots.groups import group_runs
from plots.labels import disambiguate_labels
from plots.readers.discovery import read_runs
from plots.tags import BEST_RETURN_TAG, EPISODE_RETURN_TAG, EVAL_RETURN_TAG, MEAN_RETURN_TAG, Q_BIAS_TAG, SPEED_TAG

SPECIAL_TEXT = "=_$a$ #b 50% <c>|*d*"
RETURN_TAGS = [EPISODE_RETURN_TAG, MEAN_RETURN_TAG, BEST_RETURN_TAG, EVAL_RETURN_TAG, Q_BIAS_TAG]


def write_events(directory, points, purge_step=None):
    """Add an event file with each tag's (step, value) pairs. A step takes two seconds."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    events = [Event(wall_time=1e9, file_version="brain.Event:2")]
    if purge_step is not None:
        events.append(Event(wall_time=1e9, step=purge_step, session_log=SessionLog(status=SessionLog.START)))
    for tag, pairs in points.items():
        for step, value in pairs:
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
            events.append(Event(wall_time=1e9 + 2 * step, step=step, summary=summary))
    file_count = len(list(directory.glob("events.*")))
    with (directory / f"events.out.tfevents.{file_count}.host").open("wb") as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event.SerializeToString())
    return directory


def write_run(
    name, seed, returns, env="LunarLander-v3", changed=None, start_time=1, finished=True, root="runs", **config
):
    """A run with an episode every 10 steps, unless given `steps`. `code` makes it format 2, and `algorithm` 3."""
    steps = config.pop("steps", range(10, 10 * len(returns) + 1, 10))
    pairs = list(zip(steps, returns, strict=True))
    points = dict.fromkeys(RETURN_TAGS, pairs) | {SPEED_TAG: [(step, 5) for step in steps]}
    directory = write_events(f"{root}/{env}__{name}__{seed}__{start_time}", points)
    changed = changed or {}
    defaults = {"total_timesteps": 5000, "double_q": False, "gamma": 0.99}
    if "exploration_noise" in changed or config.get("algorithm", "DQN") != "DQN":
        del defaults["double_q"]
    args = {"exp_name": name, "seed": seed, "env_id": env} | defaults | changed
    config = {"script_hash": "abc", "planned_steps": args["total_timesteps"], "changed": changed} | config
    group_hash = hashlib.sha256(json.dumps([name.removesuffix(f"_{seed}"), config]).encode()).hexdigest()[:6]
    config |= {
        "format": 3 if "algorithm" in config else 2 if "code" in config else 1,
        "run_id": uuid.uuid4().hex,
        "script": "s.py",
        "env_id": env,
        "args": args,
        "group": f"{env} {group_hash}",
        "precision": "fp32",
    }
    (directory / "config.json").write_text(json.dumps(config))
    if finished:
        (directory / "result.json").write_text(json.dumps({"steps": steps[-1]}))
    return directory


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def make_code_versions(**from_steps):
    """config.json's `code`, from each version's hash and first step."""
    return [{"hash": name, "from_step": step} for name, step in from_steps.items()]


def load_groups(*roots):
    return disambiguate_labels(group_runs(run for runs in read_runs(list(map(Path, roots))) for run in runs))


def run_to_csv(*argv):
    main([*argv, "--out", "out.csv"])
    return pd.read_csv("out.csv")
