"""A resumed run equals an uninterrupted one bit for bit, or is rejected and left unchanged."""

import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import torch
import toy_envs
from helpers import (
    ROOT,
    SMALL_SETTINGS,
    assert_same_run,
    evaluate,
    get_script_name,
    hash_files,
    hook_actions,
    import_patched_script,
    load_saved_state,
    make_small_args,
    make_toy_args,
    read_json,
    read_scalars,
    resume,
    start_process,
    to_argv,
    train_until_signal,
)

import dqn_atari
import dqn_lunar
import td3_continuous
import td7_continuous


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_resume_is_exact(script, compiled, capsys):
    args = make_small_args(script, compile=compiled)
    directory = train_until_signal(script, args, 157, signal.SIGINT)
    assert f"--resume {directory}" in capsys.readouterr().err
    train_until_signal(script, script.parse_args(["--resume", str(directory)]), 299, signal.SIGHUP)
    assert_same_run(resume(script, directory), script.train(args))
    assert not (directory / "checkpoint.pt").exists()
    assert "new episode" not in capsys.readouterr().out


def test_resume_during_the_warm_up_is_exact(script):
    """Atari's replay has not yet applied its pending priorities."""
    args = make_small_args(script, learning_starts=200)
    assert_same_run(resume(script, train_until_signal(script, args, 157)), script.train(args))


@pytest.mark.parametrize(("step", "total"), [(1, 300), (300, 300), (5_400, 5_600)], ids=["first", "last", "reseeded"])
def test_resume_is_exact_at_the_edges(step, total):
    script = dqn_atari if total > 300 else dqn_lunar
    args = make_small_args(script, total_timesteps=total, train_frequency=50, eval_frequency=0, checkpoint_frequency=0)
    args.end_e = 1  # Random play is quick.
    assert_same_run(resume(script, train_until_signal(script, args, step)), script.train(args))


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        (td3_continuous, dict(env_id="BipedalWalker-v3", env_kwargs={"max_episode_steps": 90}, total_timesteps=700)),
        (dqn_lunar, dict(env_id="toy_envs:GlobalRandomEnv-v0", total_timesteps=700)),
        (dqn_lunar, dict(prioritized=True, total_timesteps=700, num_envs=3)),
        (td7_continuous, dict(total_timesteps=550, num_envs=7)),
        (dqn_atari, dict(total_timesteps=550, num_envs=2, env_kwargs={"max_episode_steps": 400})),
        (dqn_atari, dict(total_timesteps=550, self_predictive=True, env_kwargs={})),
        (
            dqn_lunar,
            dict(env_id="toy_envs:SubnormalEnv-v0", env_kwargs={"max_episode_steps": 182}, total_timesteps=550),
        ),
    ],
    ids=["walker", "global generators", "prioritized", "vector td7", "vector atari", "model loss", "subnormal state"],
)
def test_resume_is_exact_with(script, changes, capsys):
    directory = resume(script, train_until_signal(script, make_small_args(script, **changes), 500))
    assert_same_run(directory, script.train(make_small_args(script, **changes)))
    assert "new episode" not in capsys.readouterr().out


@pytest.mark.parametrize("total", [200, 300], ids=["the last", "on the way"])
@pytest.mark.parametrize("records_video", [False, True])
def test_signal_interrupts_an_evaluation_or_video(total, records_video):
    args, actions = (
        make_toy_args(dqn_lunar, "RenderableEnv", {"length": 30}, total_timesteps=total, capture_video=records_video),
        [],
    )

    def signal_once(n, env):
        if n > (2 if records_video else 0) and (env.render_mode == "rgb_array") == records_video:
            actions.append(n)
            if len(actions) == 5:
                os.kill(os.getpid(), signal.SIGTERM)

    with hook_actions(dqn_lunar, signal_once), pytest.raises(SystemExit, match="143"):
        dqn_lunar.train(args)
    (directory,) = Path("runs").iterdir()
    assert len(actions) == 5 and "eval/mean_return" not in read_scalars(directory)
    assert_same_run(resume(dqn_lunar, directory), dqn_lunar.train(args))


def test_resume_after_sigkill_and_lock_while_running():
    settings = SMALL_SETTINGS["dqn_lunar"] | dict(total_timesteps=4_000, checkpoint_frequency=1_700, eval_frequency=0)
    process = start_process(ROOT / "dqn_lunar.py", *to_argv(settings))
    try:
        next(line for line in process.stdout if line.startswith("step 2,000"))
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)  # Until every thread has stopped, the log's writer may still write.
        (directory,) = Path("runs").iterdir()
        assert_rejected(directory, "is in use")
    finally:
        process.kill()
        process.wait()
    assert_same_run(resume(dqn_lunar, directory), dqn_lunar.train(dqn_lunar.Args(**settings)))


def test_sigint_to_the_process_group_does_not_abort_compilation(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))  # So that the compiler really runs.
    settings = SMALL_SETTINGS["dqn_lunar"] | dict(compile=True)
    process = start_process(ROOT / "dqn_lunar.py", *to_argv(settings), start_new_session=True)
    while process.poll() is None and not any(
        "cc1plus" in name for name in get_child_names(psutil.Process(process.pid))
    ):
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    printed = process.communicate()[0]
    assert (process.returncode, "eagerly" in printed, "--resume" in printed) == (130, False, True), printed


def get_child_names(process):
    try:
        return [child.name() for child in process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def test_replay_mismatch_starts_a_new_episode(capsys):
    directory = resume(dqn_lunar, train_until_signal(dqn_lunar, make_toy_args(dqn_lunar, "UnseededEnv"), 101))
    assert "new episodes start" in capsys.readouterr().out
    assert [step for step, _ in read_scalars(directory)["charts/episodic_length"]][32:34] == [99, 104]


def test_resume_with_an_edited_script_records_both_versions(capsys):
    directory, script = (
        train_until_signal(dqn_lunar, make_small_args(dqn_lunar), 100),
        import_patched_script("dqn_lunar", ("F.mse_loss", "F.huber_loss")),
    )
    config = read_json(resume(script, directory))
    assert "script has changed" in capsys.readouterr().out
    assert [code["from_step"] for code in config["code"]] == [0, 100]
    assert (directory / "script.py").read_bytes() == Path(dqn_lunar.__file__).read_bytes()
    assert (directory / f"code-{config['code'][1]['hash'][:6]}/script.py").read_bytes() == Path(
        script.__file__
    ).read_bytes()
    assert config["group"] not in [read_json(one.train(make_small_args(one)))["group"] for one in (dqn_lunar, script)]


def test_extended_run_can_be_shortened():
    args = make_small_args(dqn_lunar, total_timesteps=200, keep_checkpoint=True)
    directory, group = dqn_lunar.train(args), read_json(dqn_lunar.train(args))["group"]
    train_until_signal(dqn_lunar, dqn_lunar.parse_args(["--resume", str(directory), "--total-timesteps", "3e6"]), 250)
    evaluate(dqn_lunar, directory)
    assert read_json(directory, "evaluation-*.json")["steps"] == 200 and read_json(directory)["group"] != group
    assert_rejected(directory, "has completed 250 steps", "--total-timesteps", 249)
    resume(dqn_lunar, directory, "--total-timesteps", 300)
    assert_same_run(directory, resume(dqn_lunar, dqn_lunar.train(args), "--total-timesteps", 300))


def test_best_mean_return_uses_only_full_windows():
    def reward_first_step(n, env):
        env.unwrapped.reward = 100.0 if n == 0 and not env.unwrapped.actions else 0.0

    with hook_actions(dqn_lunar, reward_first_step):
        directory = dqn_lunar.train(make_toy_args(dqn_lunar, total_timesteps=306, eval_frequency=0))
    assert read_scalars(directory)["charts/best_mean_return"] == [(300, 1), (303, 1), (306, 1)]
    assert (
        read_json(dqn_lunar.train(make_toy_args(dqn_lunar, total_timesteps=299)), "result.json")["best_mean_return"]
        is None
    )


def test_extended_run_keeps_its_schedule():
    directory = dqn_lunar.train(
        make_small_args(dqn_lunar, total_timesteps=200, exploration_fraction=1, keep_checkpoint=True)
    )
    resume(dqn_lunar, directory, "--total-timesteps", "4e2")
    assert_same_run(
        directory, dqn_lunar.train(make_small_args(dqn_lunar, total_timesteps=400, exploration_fraction=0.5))
    )
    assert json.loads((directory / "result.json").read_text())["steps"] == 400


def test_runtime_flags_may_change():
    directory = train_until_signal(dqn_lunar, make_small_args(dqn_lunar), 100)
    resume(dqn_lunar, directory / "checkpoint.pt", "--checkpoint-frequency", 0, "--keep-checkpoint", "--seed", 1)
    assert_same_run(directory, dqn_lunar.train(make_small_args(dqn_lunar)))
    assert (directory / "checkpoint.pt").exists()


def test_failed_write_keeps_the_previous_checkpoint():
    directory = train_until_signal(dqn_lunar, make_small_args(dqn_lunar), 100)
    before, limits = (directory / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(gym.error.Error, match="cannot write .*checkpoint.pt: .*File too large"):
            resume(dqn_lunar, directory)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (directory / "checkpoint.pt").read_bytes() == before and not list(directory.glob("*.partial"))
    assert_same_run(resume(dqn_lunar, directory), dqn_lunar.train(make_small_args(dqn_lunar)))


@pytest.mark.parametrize("script", [dqn_lunar, td3_continuous], ids=get_script_name)
@pytest.mark.parametrize(("bad", "message"), [("reward", "the reward is nan"), ("obs", r"an observation is \[\[nan")])
def test_non_finite_value_keeps_the_previous_checkpoint(script, bad, message):
    with pytest.raises(gym.error.Error, match=message):
        script.train(make_toy_args(script, options={"bad_step": 80, "bad": bad}))
    (directory,) = Path("runs").iterdir()
    assert torch.load(directory / "checkpoint.pt", weights_only=True)["step"] == 70
    assert not (directory / "model.pt").exists()


def assert_rejected(directory, message, *argv, script=dqn_lunar):
    before = hash_files(directory)
    with pytest.raises(Exception, match=message):
        resume(script, directory, *argv)
    assert hash_files(directory) == before


def set_newer_format(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))


def zero_4_kb_of_replay(path):
    data = path.read_bytes()
    offset = data.index(torch.load(path)["state"]["buffer"]["rows"]["rows"].numpy().tobytes())
    path.write_bytes(data[:offset] + bytes(4096) + data[offset + 4096 :])


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("checkpoint.pt", Path.unlink, "has no checkpoint.pt"),
        ("checkpoint.pt", lambda path: path.write_bytes(path.read_bytes()[:5000]), "checkpoint.pt is corrupt"),
        ("checkpoint.pt", lambda path: path.write_bytes(b""), "checkpoint.pt is corrupt"),
        ("checkpoint.pt", zero_4_kb_of_replay, "checkpoint.pt is corrupt"),
        ("checkpoint.pt", lambda path: torch.save(torch.nn.Linear(1, 1), path), "not an offpolicy file"),
        ("checkpoint.pt", lambda path: torch.save({"weight": torch.ones(1)}, path), "another run"),
        ("config.json", set_newer_format, "has format 4"),
        ("config.json", lambda path: path.write_text("{"), "Expecting"),
        ("config.json", Path.unlink, "config.json.*No such file"),
    ],
)
def test_corrupt_run_is_rejected(name, corrupt, message):
    directory = train_until_signal(dqn_lunar, make_small_args(dqn_lunar), 60)
    corrupt(directory / name)
    assert_rejected(directory, message)


def test_conflicting_resume_is_rejected():
    directory = train_until_signal(dqn_lunar, make_small_args(dqn_lunar), 50)
    assert_rejected(directory, "--gamma 0.5 conflicts with the stored value 0.99", "--gamma", 0.5)
    assert_rejected(
        directory, "--n-step 1 conflicts with the stored value 3", "--n-step", 1
    )  # 1 is the script's default
    assert_rejected(directory, "has completed 50 steps", "--total-timesteps", 49)
    assert_rejected(directory, "written by dqn_lunar.py", script=td3_continuous)
    assert_rejected(
        directory,
        "body.1.weight is of shape",
        script=import_patched_script("dqn_lunar", ("nn.LayerNorm(output_size)", "nn.Tanh()")),
    )
    other = train_until_signal(dqn_lunar, make_small_args(dqn_lunar), 60)
    shutil.copy(directory / "checkpoint.pt", other)
    assert_rejected(other, "belongs to another run")
    assert_rejected(resume(dqn_lunar, directory, "--keep-checkpoint"), "give --total-timesteps 301 or more")
    assert_rejected(dqn_lunar.train(make_small_args(dqn_lunar)), "--keep-checkpoint", "--total-timesteps", 400)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_moved_directory_resumes():
    def move(_, env):
        if len(env.unwrapped.actions) == 100:
            next(Path("runs").iterdir()).rename("moved")

    with hook_actions(dqn_lunar, move), pytest.raises((FileNotFoundError, gym.error.Error)):
        dqn_lunar.train(make_toy_args(dqn_lunar))
    assert_same_run(resume(dqn_lunar, "moved"), dqn_lunar.train(make_toy_args(dqn_lunar)))


def test_stored_script_resumes_its_run():
    directory = train_until_signal(dqn_lunar, make_small_args(dqn_lunar), 50).rename("moved here")
    process = start_process(directory / "script.py", "--resume", directory)
    assert process.communicate() and process.returncode == 0
    assert_same_run(directory, dqn_lunar.train(make_small_args(dqn_lunar)))


@pytest.mark.parametrize("script", [dqn_lunar, td3_continuous], ids=get_script_name)
@pytest.mark.parametrize("method", ["step", "reset"])
def test_exception_from_one_environment_saves_the_last_complete_step(script, method, capsys, monkeypatch):
    args = make_toy_args(script, "RandomLengthEnv", num_envs=3)
    original, add, step_count = getattr(toy_envs.RandomLengthEnv, method), script.ReplayBuffer.add, 0
    envs = []

    def count_and_add(*arguments):
        nonlocal step_count
        step_count += 3
        add(*arguments)

    def fail_in_last_env(env, *arguments, **kwargs):
        if env not in envs:
            envs.append(env)
        if step_count >= 99 and env is envs[-1]:
            raise ConnectionResetError("the simulator crashed")
        return original(env, *arguments, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(ConnectionResetError):  # main does not hide its traceback.
        patch.setattr(script.ReplayBuffer, "add", count_and_add)
        patch.setattr(toy_envs.RandomLengthEnv, method, fail_in_last_env)
        patch.setattr(script, "parse_args", lambda: args)
        script.main()
    (directory,) = Path("runs").iterdir()
    assert torch.load(directory / "checkpoint.pt")["step"] == step_count >= 99
    assert f"--resume {directory}" in capsys.readouterr().err
    assert_same_run(resume(script, directory), script.train(args))


def test_resume_discards_logs_that_are_ahead_of_the_checkpoint():
    directory = train_until_signal(dqn_lunar, make_small_args(dqn_lunar), 140)
    checkpoint = (directory / "checkpoint.pt").read_bytes()
    train_until_signal(dqn_lunar, dqn_lunar.parse_args(["--resume", str(directory)]), 250)
    (directory / "checkpoint.pt").write_bytes(checkpoint)  # as after SIGKILL
    assert_same_run(resume(dqn_lunar, directory), dqn_lunar.train(make_small_args(dqn_lunar)))


def test_replayed_history_does_not_grow_with_the_run():
    args = make_toy_args(dqn_lunar, "RandomLengthEnv", num_envs=3, total_timesteps=3_000, learning_starts=3_000)
    histories = load_saved_state(train_until_signal(dqn_lunar, args, 2_900))["envs"]["histories"]
    assert len(histories) == 3 and all(len(history["actions"]["ndarray"]) < 6 for history in histories)
