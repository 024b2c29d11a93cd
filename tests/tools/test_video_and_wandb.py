"""Video, the live window, and W&B through its real client, offline."""

import json
import os
import shutil
import struct
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import cv2
import gymnasium as gym
import imageio_ffmpeg
import pytest
import wandb
from helpers import (
    ROOT,
    SMALL_SETTINGS,
    assert_same_run,
    get_script_name,
    make_small_args,
    make_toy_args,
    read_scalars,
    resume,
    start_process,
    to_argv,
    train_until_signal,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import dqn_atari
import dqn_lunar
import td3_continuous


def test_video_is_h264_with_changing_frames(script, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    kwargs = (
        {"max_num_frames_per_episode": 500} if get_script_name(script) == "dqn_atari" else {"max_episode_steps": 12}
    )
    settings = SMALL_SETTINGS[get_script_name(script)] | dict(
        total_timesteps=1, env_kwargs=kwargs, runs_dir="é 100%d $x"
    )
    process = start_process(ROOT / f"{get_script_name(script)}.py", *to_argv(settings), "--capture-video")
    printed = process.communicate()[0]
    assert process.returncode == 0 and "Traceback" not in printed, printed
    (path,) = Path().glob("*/*/videos/*.mp4")
    video, frames = cv2.VideoCapture(str(path.rename("video.mp4"))), []
    while (frame := video.read()[1]) is not None:
        frames.append(frame)
    assert b"avc1" in Path("video.mp4").read_bytes()
    assert next(imageio_ffmpeg.read_frames("video.mp4"))["pix_fmt"].startswith("yuv420p")  # QuickTime plays no other.
    assert len(frames) >= 10 and frames[0].std() > 10 and (frames[0] != frames[-1]).any()


def test_compiler_loads_after_mujoco_has_rendered():
    """Mesa and Triton each contain LLVM, and the wrong load order segfaults."""
    code = "import td3_continuous as script; script.call_tool('check_rendering', script.Args()); import torch._dynamo"
    process = start_process("-c", code)
    printed = process.communicate()[0]
    assert process.returncode == 0, printed


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux renders with EGL")
def test_missing_egl_is_reported_before_training(monkeypatch):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", "no-such-driver.json")
    process = start_process(ROOT / "td3_continuous.py", "--capture-video", "--total-timesteps", 1)
    printed = process.communicate()[0]
    assert process.returncode and "EGL" in printed, printed
    assert not Path("runs").exists()


def read_records(path):
    """A .wandb file is a LevelDB log: after a header, 32 KiB blocks of (checksum, length, kind, bytes)."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


def test_wandb_receives_every_metric_across_a_resume():
    plain = make_small_args(dqn_lunar, env_id="gridworld:GridWorld-v0")
    directory = train_until_signal(
        dqn_lunar, make_small_args(dqn_lunar, env_id=plain.env_id, track=True, capture_video=True), 150
    )
    assert_same_run(resume(dqn_lunar, directory), dqn_lunar.train(plain))

    logs = sorted(directory.glob("wandb/offline-run-*/*.wandb"))
    written = [record for log in logs for record in read_records(log)]
    runs = [record.run for record in written if record.HasField("run")]
    config = json.loads((directory / "config.json").read_text())
    assert len(logs) == 2 and {(run.run_id, run.run_group) for run in runs} == {(config["run_id"], config["group"])}
    assert {item.key: item.value_json for item in runs[0].config.update}["n_step"] == "3"
    assert any(record.metric.glob_name == "*" and record.metric.step_metric == "global_step" for record in written)
    logged = defaultdict(list)
    for record in written:
        row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for tag in row:
            logged[tag].append((row["global_step"], row[tag]))
    for tag, points in read_scalars(directory).items():
        assert logged[tag] == [(step, pytest.approx(value, rel=1e-6)) for step, value in points]
    files = [file.path for record in written for file in record.files.files]
    assert "script.py" in files and sum(name.endswith(".mp4") for name in files) == 2


def test_wandb_directory_follows_the_working_directory(monkeypatch, tmp_path):
    for directory in (tmp_path / "first", tmp_path / "second"):
        directory.mkdir()
        monkeypatch.chdir(directory)
        directory = dqn_lunar.train(make_toy_args(dqn_lunar, total_timesteps=1, track=True))
        (log,) = directory.glob("wandb/offline-run-*/*.wandb")
        assert [record.exit.exit_code for record in read_records(log) if record.HasField("exit")] == [0]


def test_stopped_run_sets_the_wandb_exit_code(capfd):
    directory = train_until_signal(dqn_lunar, make_small_args(dqn_lunar, track=True), 50)
    assert "Traceback" not in capfd.readouterr().err
    (log,) = directory.glob("wandb/offline-run-*/*.wandb")
    assert [record.exit.exit_code for record in read_records(log) if record.HasField("exit")] == [1]


def test_group_ignores_only_the_seed():
    def get_group(**changes):
        directory = dqn_lunar.train(make_toy_args(dqn_lunar, total_timesteps=1, **changes))
        return json.loads((directory / "config.json").read_text())["group"]

    assert get_group(exp_name="q2_dqn_1", seed=1) == get_group(exp_name="q2_dqn_2", seed=2, checkpoint_frequency=5)
    assert get_group(exp_name="n_step_5", seed=1) == get_group(exp_name="n_step_5", seed=2)
    assert (
        get_group(exp_name="lr_1e-3", seed=3)
        == get_group(exp_name="lr_1e-3", seed=4)
        != get_group(exp_name="lr_1e-4", seed=4)
    )
    assert get_group(exp_name="width_64") != get_group(exp_name="width_128")
    assert len({get_group(exp_name="a"), get_group(exp_name="b"), get_group(exp_name="a", gamma=0.5)}) == 3


def test_callers_wandb_run_stays_open():
    with wandb.init(dir=Path.cwd()) as mine:
        dqn_lunar.train(make_toy_args(dqn_lunar, total_timesteps=3, track=True))
        assert wandb.run is mine
        mine.log({"after": 1})
    (log,) = Path().rglob("*.wandb")
    keys = {item.key or item.nested_key[0] for record in read_records(log) for item in record.history.item}
    assert {"eval/mean_return", "after"} <= keys


def test_progress_is_printed_as_lines_without_a_terminal(capsys):
    dqn_lunar.train(
        make_toy_args(dqn_lunar, total_timesteps=2000, learning_starts=2000, eval_frequency=0, checkpoint_frequency=0)
    )
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step ")]
    assert [line.split(":")[0] for line in lines] == ["step 1,000", "step 2,000"] and "return 3.0" in lines[0]


def test_run_in_a_wandb_sweep_resumes_with_the_same_id():
    args = make_toy_args(dqn_lunar, track=True)
    init = wandb.init
    with mock.patch.object(wandb, "init", lambda *a, **options: init(*a, **options | {"id": "assigned"})):
        directory = train_until_signal(dqn_lunar, args, 50)  # Inside a sweep, init ignores the id that it is given.
    logs = list(resume(dqn_lunar, directory).glob("wandb/offline-run-*/*.wandb"))
    ids = [record.run.run_id for log in logs for record in read_records(log) if record.HasField("run")]
    assert len(logs) == 2 and set(ids) == {"assigned"}


def test_tensorboard_shows_the_flags():
    directory = dqn_lunar.train(make_toy_args(dqn_lunar, total_timesteps=1, gamma=0.125))
    (event,) = EventAccumulator(str(directory)).Reload().Tensors("hyperparameters/text_summary")
    assert json.loads(event.tensor_proto.string_val[0])["gamma"] == 0.125


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has DISPLAY")
def test_render_requires_a_display(monkeypatch):
    for name in "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(gym.error.Error, match="--render requires a display"):
        dqn_lunar.train(make_small_args(dqn_lunar, render=True))


@pytest.mark.skipif(not shutil.which("Xvfb"), reason="Xvfb is not installed")
@pytest.mark.parametrize("script", [dqn_lunar, dqn_atari, td3_continuous], ids=get_script_name)
def test_render_shows_a_live_window(script):
    directory = script.train(make_small_args(script, total_timesteps=1))
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "640x480x24", "-fbdir", "."]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            env = os.environ | {"DISPLAY": f":{server.stdout.readline().strip()}", "SDL_VIDEODRIVER": "x11"}
            process = start_process(script.__file__, "--evaluate", directory, "--render", env=env)
            screens = set()
            while process.poll() is None:
                screens.add(hash(Path("Xvfb_screen0").read_bytes()))
                time.sleep(0.05)
        finally:
            server.terminate()
    assert process.returncode == 0 and len(screens) > 5, process.stdout.read()
