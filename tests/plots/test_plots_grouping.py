"""Which runs are pooled as seeds, and how external logs get their names and environments."""

import pytest
from support.fake_runs import (
    load_groups,
    run_to_csv,
    write_file,
    write_run,
)

from plots.tags import EPISODE_RETURN_TAG


def summarize_groups(*roots):
    return sorted((group.env, group.label, len(group.runs)) for group in load_groups(*roots))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("lr_1e-3 lr_1e-4", [("", "lr_1e-3", 1), ("", "lr_1e-4", 1)]),
        ("net_32 net_64", [("", "net_32", 1), ("", "net_64", 1)]),
        ("n_step_1 n_step_2", [("", "n_step_1", 1), ("", "n_step_2", 1)]),
        ("gamma_0.8 gamma_0.9", [("", "gamma_0.8", 1), ("", "gamma_0.9", 1)]),
        ("sac_1 sac_2", [("", "sac", 2)]),
        ("lr_1e-3_seed7 lr_1e-3_seed42", [("", "lr_1e-3", 2)]),
        ("sac/seed_7 sac/seed_42", [("", "sac", 2)]),
        (
            "dqn/CartPole-v1_1 dqn/CartPole-v1_3 ppo/CartPole-v1_1",
            [("CartPole-v1", "dqn", 2), ("CartPole-v1", "ppo", 1)],
        ),
        ("dqn/ALE-Pong-v5_1", [("ALE/Pong-v5", "dqn", 1)]),
        ("Hopper-v5/SAC_1 Ant-v5/SAC_1", [("Ant-v5", "SAC", 1), ("Hopper-v5", "SAC", 1)]),
        ("Ant-v4/sac/0/220101-120000 Ant-v4/sac/1/220101-120001", [("Ant-v4", "sac", 2)]),
        ("Thesis-v2/sac", [("", "sac", 1)]),
    ],
)
def test_external_path_gives_name_seed_and_environment(directories, expected):
    for directory in directories.split():
        write_file(f"logs/{directory}/monitor.csv", "r,l,t\n1,10,1\n")
    assert summarize_groups("logs") == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"a_3": 3, "a_4": 4}, {"a": 2}),
        ({"a_seed3": 3}, {"a": 1}),
        ({"a_s3": 3, "b-3": 3}, {"a": 1, "b": 1}),
        ({"lr_1e-3": 3, "lr_1e-4": 4}, {"lr_1e-3": 1, "lr_1e-4": 1}),
        ({"a_13": 3, "a_14": 4}, {"a_13": 1, "a_14": 1}),
    ],
)
def test_native_suffix_is_dropped_only_if_it_is_the_seed(names, expected):
    for name, seed in names.items():
        write_run(name, seed, [1])
    assert {group.name: len(group.runs) for group in load_groups("runs")} == expected


def test_native_suffix_shared_by_seeds_is_kept():
    for seed in 1, 2, 3:
        write_run("layers_2", seed, [1])
    assert summarize_groups("runs") == [("LunarLander-v3", "layers_2", 3)]


def test_each_plain_label_is_applied_or_rejected():
    paths = [write_file(f"{name}/monitor.csv", "r,l,t\n1,10,1\n") for name in ("lr_1e-3", "lr_1e-4", "a_1", "a_2")]
    assert run_to_csv("table", *paths[:2], "--label", "x", "y").name.tolist() == ["x", "y"]
    with pytest.raises(SystemExit, match="name seeds of one configuration"):
        run_to_csv("table", *paths[2:], "--label", "x", "y")


@pytest.mark.parametrize("roots", [["run"], ["run/0.monitor.csv", "run/1.monitor.csv"]])
def test_workers_are_merged_by_end_time(roots):
    write_file("run/0.monitor.csv", '#{"t_start": 100.0}\nr,l,t\n1,10,1\n3,10,3\n')
    write_file("run/1.monitor.csv", '#{"t_start": 101.5}\nr,l,t\n2,5,0.5\n4,5,2\n')
    write_file("run/2.monitor.csv", '#{"t_start": 102.0}\nr,l,t\n')
    table = run_to_csv("curves", *roots, "--tag", EPISODE_RETURN_TAG)
    assert table[["step", "mean", "n"]].to_numpy().tolist() == [[10, 1, 1], [15, 2, 1], [25, 3, 1], [30, 4, 1]]


def test_named_columns_read_any_csv():
    path = write_file("test_rew.csv", "env_step,rew,std,time\n100,-20.0,9,1.5\n200,3.5,9,3.0\n")
    with pytest.raises(SystemExit, match="--step-column NAME --value-column NAME.*env_step,rew"):
        run_to_csv("table", path)
    with pytest.raises(SystemExit, match="'rwe' is not in .* it has env_step, rew, std, time"):
        run_to_csv("table", path, "--step-column", "env_step", "--value-column", "rwe")
    table = run_to_csv("table", path, "--step-column", "env_step", "--value-column", "rew")
    assert table[["steps", "train"]].to_numpy().tolist() == [[200, 3.5]]


def test_tfevents_in_experiment_name_adds_no_run():
    write_run("a.tfevents.1", 1, [1])
    write_file("runs/logs/a.tfevents.1_on_LunarLander-v3.log", "text")
    write_file("runs/figures/my_tfevents.png", "text")
    assert summarize_groups("runs") == [("LunarLander-v3", "a.tfevents.1", 1)]


def test_algorithm_comes_from_config():
    write_run("a", 1, [1], algorithm="SAC", changed={"policy_noise": 0.2})
    write_run("b", 1, [1], algorithm="DQN", changed={"double_q": True})
    write_run("c", 1, [1], changed={"exploration_noise": 0.1})
    assert [group.algorithm for group in load_groups("runs")] == ["SAC", "Double DQN", "DDPG"]
