"""--evaluate: roll out a saved model, on its training environment or on another."""

import json
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from .policies import load_agent
from .stored_runs import StoredRun, open_run
from .video import check_rendering, record_video, show_window
from .wrapper_state import load_observation_statistics, load_wrapper_state

SAMPLING_FLAGS = "seed", "eval_episodes", "eval_epsilon"


def evaluate_run(script: ModuleType, args: Any) -> list[float]:
    """Evaluate args.evaluate, save the returns beside the model, and return them."""
    stored = open_run(args.evaluate)
    stored.check_args(script, args, may_differ=[*SAMPLING_FLAGS, "env_id", "env_kwargs"])
    model = stored.load_model()
    stored.warn_if_changed(script)
    args = replace(args, compile=False)
    if args.capture_video or args.render:
        check_rendering(script, args)
    condition = describe_condition(script, args, stored, model)
    seed = [args.seed, 4]  # Training uses the streams 0 to 3.

    device = script.configure_torch(args)
    with script.make_eval_env(args, {}) as env:
        load_statistics = load_wrapper_state if condition["is_training_env"] else load_observation_statistics
        load_statistics(script, env, model["wrappers"])
        wrapper_state = script.get_wrapper_state(env)
        agent = load_agent(script, args, env, model, device)
        final_infos, q_bias = script.evaluate(args, agent, env, np.random.default_rng(seed))
    returns, metrics = [info["raw_return"] for info in final_infos], script.summarize_evaluation(final_infos, q_bias)
    print(f"Return over {len(returns)} episodes: {metrics['mean_return']:.2f} +/- {metrics['std_return']:.2f}")
    if "success_rate" in metrics:
        print(f"Success rate: {metrics['success_rate']:.2f}")

    path = (
        stored.directory / f"evaluation-{script.compute_hash([condition, script.collect_source_files(args)])[:6]}.json"
    )
    script.write_atomically(path, condition | metrics | {"returns": returns})
    print(f"Wrote {path}" + ("" if condition["is_training_env"] else ", for a condition that differs from training"))
    if args.capture_video:
        video_path = stored.directory / "videos" / f"{path.stem}.mp4"
        record_video(script, args, agent, wrapper_state, seed, video_path)
        print(f"Wrote {video_path}")
    if args.render:
        show_window(script, args, agent, wrapper_state, seed)
    return returns


def describe_condition(script: ModuleType, args: Any, stored: StoredRun, model: dict[str, Any]) -> dict[str, Any]:
    """Identify the model and the environment, so that a result is never attributed to others."""
    env_id = script.parse_env_id(args)[1]
    env_kwargs = json.loads(json.dumps(args.env_kwargs, default=str))
    is_same_env = (env_id, env_kwargs) == (stored.config["env_id"], stored.config["args"]["env_kwargs"])
    is_finished = (stored.directory / "result.json").exists()
    return {name: getattr(args, name) for name in SAMPLING_FLAGS if hasattr(args, name)} | {
        # A model of format 1 does not record its step.
        "steps": model.get("step", stored.config["args"]["total_timesteps"] if is_finished else None),
        "model": stored.model_path.name,
        "model_hash": script.compute_hash(stored.model_path.read_bytes()),
        "env_id": env_id,
        "env_kwargs": env_kwargs,
        "is_training_env": is_same_env and not has_env_code_changed(script, args, stored),
    }


def has_env_code_changed(script: ModuleType, args: Any, stored: StoredRun) -> bool:
    versions = stored.config.get("code", [])
    directory = stored.directory / (f"code-{versions[-1]['hash'][:6]}" if len(versions) > 1 else "")
    stored_sources = {path.read_bytes() for path in directory.glob("environment/**/*.py")}
    return not stored_sources <= set(script.collect_source_files(args).values())
