"""Which runs benchmark/sweep.sh plans."""

import json
from pathlib import Path

import pytest
from support.fake_runs import (
    write_file,
    write_run,
)
from support.sweeps import (
    STUB_SCRIPT,
    plan_commands,
    run_sweep,
)

import ddpg_continuous
import dqn_lunar
import td3_continuous
from benchmark.sweep import runner
from benchmark.sweep.jobs import Job
from plots import project
from plots.flags import is_smoke_run
from plots.project import ROOT


def test_assignment_plans_minimal_runs():
    commands = plan_commands("assignment", "q2", "--runs-dir", "my $runs", "--", "--track")
    names = [argv[0].removeprefix("--exp-name=") for argv in commands]
    assert [sum(name.startswith(f"q{i}") for name in names) for i in range(1, 8)] == [1, 6, 4, 8, 1, 7, 1]
    assert {"q1", "q2_dqn_3", "q2_doubledqn_1", "q3_hparam4", "q4_ddpg_up2_lr1e-3"} <= set(names)
    assert all("--track" in argv and "my $runs" in argv for argv in commands)
    assert not list(Path().iterdir())


def test_assignment_starts_longest_dependency_chains_first():
    questions = [argv[0].removeprefix("--exp-name=")[:2] for argv in plan_commands("assignment")]
    assert list(dict.fromkeys(questions)) == ["q6", "q7", "q4", "q5", "q1", "q3", "q2"]


def test_vary_and_env_ids():
    commands = plan_commands("q3", "--vary", "--hidden_sizes 8,8 16", "--env-ids", "CartPole-v1", "--seeds=4,5")
    assert [argv[2:3] + argv[8:] for argv in commands] == [
        [seed, "CartPole-v1", "--hidden-sizes", *sizes] for sizes in (["8", "8"], ["16"]) for seed in "45"
    ]


@pytest.mark.parametrize(
    ("only", "names"),
    [("no_twin", ["q7_td3_no_twin"] * 3), ("doubledqn_2", ["q2_doubledqn_2"]), ("best", ["q7_td3_mine"] * 3)],
)
def test_only_filters_by_name(only, names):
    write_run("q6_td3_mine", 1, [1000], env="InvertedPendulum-v5")
    assert [argv[0].removeprefix("--exp-name=") for argv in plan_commands("q2", "q7", "--only", only)] == names


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["q9"], "neither a sweep"),
        (["q2", "--seeds", "1", "2"], "in quotes"),
        (["q2", "--seeds", "one"], "non-negative integers"),
        (["q2", "--seeds"], "expected one argument"),
        (["q2", "--seeds", ""], "needs a value"),
        (["q3", "--vary", "gama 1"], "not a flag of dqn_lunar.py"),
        (["q3", "--vary", "gamma 1", "--vary", "gamma 0"], "twice"),
        (["q2", "--track"], "after a lone --"),
        (["q2", "--vary", "gamma 1"], "for q3 and run"),
        (["q3", "--vary", "gamma"], "its values"),
        (["q3", "--vary", 'env-kwargs {"a": 1'], "do not match"),
        (["q2", "--only", "*"], "no run has * in its name"),
        (["run"], "name a script"),
        (["run", "nowhere.py"], "there is no script"),
        (["q2", "--jobs", "0"], "1 or more"),
    ],
)
def test_invalid_options_are_rejected(argv, message):
    status, _, errors = run_sweep(*argv)
    assert status and message in errors


def test_q7_ablations_ignore_q6_result():
    write_run("q6_td3_bare", 1, [1000], env="InvertedPendulum-v5", changed={"policy_frequency": 1, "policy_noise": 0})
    best, control, *without = (vars(td3_continuous.parse_args(argv)) for argv in plan_commands("q7", "--seeds", "1"))
    assert (best["policy_frequency"], best["policy_noise"]) == (1, 0)
    taken = [{name for name in control if args[name] != control[name]} - {"exp_name"} for args in without]
    assert taken == [{"num_critics"}, {"policy_noise"}, {"policy_frequency"}]


def test_q4_to_q7_share_layer_norm_default():
    def get_layer_norm_values(*extra):
        commands = plan_commands("q4", "q5", "q6", "q7", "--seeds", "1", "--", *extra)
        scripts = [ddpg_continuous if "_ddpg_" in argv[0] else td3_continuous for argv in commands]
        return {script.parse_args(argv).layer_norm for script, argv in zip(scripts, commands, strict=True)}

    assert (get_layer_norm_values(), get_layer_norm_values("--layer-norm")) == ({False}, {True})


@pytest.mark.parametrize("between", [" ", ", ", "\n"])
def test_vary_preserves_json(between):
    values = [{"a": 1, "b": [2, 3]}, {"c": {"d": 'x, "}" & $HOME *'}}, {}]
    texts = [json.dumps(values[0], separators=(",", ":")), *map(json.dumps, values[1:])]
    commands = plan_commands("run", "dqn_lunar.py", "--seeds", "1", "--vary", f"env-kwargs {between.join(texts)}")
    assert [dqn_lunar.parse_args(argv).env_kwargs for argv in commands] == values
    assert [argv[0] for argv in commands] == [f"--exp-name=dqn_lunar_env-kwargs{text}" for text in texts]


def test_vary_takes_lists_in_brackets():
    commands = plan_commands("q3", "--seeds", "1", "--vary", "hidden-sizes [8, 8] [16]")
    assert [dqn_lunar.parse_args(argv).hidden_sizes for argv in commands] == [(8, 8), (16,)]


def test_q5_uses_best_local_or_published_q4(monkeypatch):
    for root, name, changed in (
        ("runs", "up4_lr1e-3", {"updates_per_step": 4}),
        ("published", "up1_lr1", {"learning_rate": 1}),
    ):
        write_run("q4_ddpg_slow", 1, [0, 1000], env="InvertedPendulum-v5", root=root)
        write_run(
            f"q4_ddpg_{name}", 1, [1000, 1000], env="InvertedPendulum-v5", changed=changed | {"gamma": 0}, root=root
        )
    (argv,) = plan_commands("q5", "--seeds", "1")
    assert (argv[0], argv[5:8]) == ("--exp-name=q5_ddpg_hard_up4_lr1e-3", ["--updates-per-step", "4", "--env-id"])
    monkeypatch.setattr(project, "PUBLISHED_DIRECTORY", Path("published"))
    write_run("q4_ddpg_toy", 1, [1000], changed={"total_timesteps": 1000, "learning_starts": 900}, root="tried")
    _, out, errors = run_sweep("q5", "--dry-run", "--runs-dir", "tried")
    assert "--learning-rate 1 " in out and "published, the best is q4_ddpg_up1_lr1: 1 of 1 seeds" in errors
    assert plan_commands("q5", "--smoke", "--runs-dir", "tried")[0][0] == "--exp-name=q5_ddpg_hard_toy"


def test_is_smoke_run_matches_smoke_option():
    for options, smoke in ([], False), (["--smoke"], True):
        assert {is_smoke_run(vars(dqn_lunar.parse_args(argv))) for argv in plan_commands("compare", *options)} == {
            smoke
        }


def test_job_json_round_trip():
    job = Job(ROOT / "dqn_lunar.py", "a=b", "3", "my runs", ["--gamma", "script=", ""], "q4_", "suffix", 5)
    assert Job.from_json(job.to_json()) == job


def test_repeated_vary_is_grid_over_flags_that_each_script_has():
    grid = ["--vary", "gamma 0.9 0.99", "--vary", "n-step 1 3"]
    commands = plan_commands("run", "dqn_lunar.py", "td3_continuous.py", *grid, "--seeds", "1")
    assert [argv[0].removeprefix("--exp-name=") for argv in commands] == [
        *(f"dqn_lunar_gamma{gamma}_n-step{steps}" for gamma in (0.9, 0.99) for steps in (1, 3)),
        "td3_continuous_gamma0.9",
        "td3_continuous_gamma0.99",
    ]
    assert commands[1][5:] == ["--gamma", "0.9", "--n-step", "3"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--seeds", "1"], ["--env-threads", "8"]),
        (["--seeds", "1 2 3"], ["--env-threads", "2"]),
        (["--seeds", "1 2 3", "--jobs", "2"], ["--env-threads", "4"]),
        (["--seeds", "1 2 3 4 5 6 7 8 9", "--jobs", "9"], ["--env-threads", "1"]),
        (["--seeds", "1", "--", "--env_threads=0"], ["--env_threads=0"]),
    ],
)
def test_env_threads_divide_cores_among_jobs(options, expected, monkeypatch):
    monkeypatch.setattr("benchmark.sweep.__main__.get_cpu_count", lambda: 8)
    monkeypatch.setattr(runner, "get_cpu_count", lambda: 8)
    assert plan_commands("run", write_file("stub.py", STUB_SCRIPT), *options)[0][5:] == expected


@pytest.mark.skipif(not (ROOT / "sac_continuous.py").exists(), reason="needs sac_continuous.py")
def test_td7_sweep_includes_sac_and_single_seed_environments():
    runs = [(argv[0].removeprefix("--exp-name="), argv[6]) for argv in plan_commands("td7")]
    assert runs.count(("td7_sac", "HalfCheetah-v5")) == 3
    assert [runs.count((name, env)) for name in ("td7_td7", "td7_sac") for env in ("Ant-v5", "Humanoid-v5")] == [1] * 4
