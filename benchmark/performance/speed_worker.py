"""Train one baseline on one workload of speed.py, and write when it passed two steps to timestamps.json."""

import argparse
import json
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from stable_baselines3.common.noise import NormalActionNoise


def build_agent(implementation: str, workload: str, learning_starts: int, device: str) -> Any:
    """The baseline's agent with the workload's environment, networks, batch size and updates per step."""
    library = import_module("sbx" if implementation == "sbx" else "stable_baselines3")
    policy_kwargs: dict[str, Any] = {"optimizer_kwargs": {"fused": True}} if implementation == "sb3-fused" else {}
    options = {
        "learning_starts": learning_starts,
        "buffer_size": 50_000,
        "seed": 1,
        "device": device,
        "policy_kwargs": policy_kwargs,
        "gradient_steps": 1,
    }
    if workload in ("td3", "ddpg", "sac"):
        policy_kwargs["net_arch"] = [256, 256]
        noise = None if workload == "sac" else NormalActionNoise(np.zeros(6), np.full(6, 0.1))
        algorithm = getattr(library, workload.upper())
        return algorithm("MlpPolicy", "HalfCheetah-v5", batch_size=256, train_freq=1, action_noise=noise, **options)
    options |= {"batch_size": 32, "exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}
    if workload == "lunar":
        policy_kwargs["net_arch"] = [64, 64]
        return library.DQN("MlpPolicy", "LunarLander-v3", train_freq=1, target_update_interval=250, **options)
    gym.register_envs(ale_py)
    env = FrameStackObservation(AtariPreprocessing(gym.make("MsPacman-v0", frameskip=1, obs_type="grayscale")), 4)
    return library.DQN("CnnPolicy", env, train_freq=4, target_update_interval=4_000, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("implementation", "workload", "device"):
        parser.add_argument(name)
    for name in ("learning_starts", "first_step", "last_step"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    agent = build_agent(args.implementation, args.workload, args.learning_starts, args.device)
    timestamps = []
    for step in (args.first_step, args.last_step):
        agent.learn(step - agent.num_timesteps, reset_num_timesteps=False)
        timestamps.append(time.time())
    Path("timestamps.json").write_text(json.dumps(timestamps))


if __name__ == "__main__":
    main()
