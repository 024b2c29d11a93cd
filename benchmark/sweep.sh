#!/usr/bin/env bash
# The study: each function below lists the runs of one sweep. The package sweep/ reads the command line, and then
# skips, resumes or starts each run. See sweep.sh --help. This file keeps to bash 3.2, which is what macOS has.
set -ef

# `train SCRIPT NAME FLAGS...` adds a run for each seed. To add a sweep, write a function sweep_<name>.
# In NAME, @seed is the seed, @index counts the points of VARY, and @best ends the name of the best BEST_OF run.
# These variables apply to the runs that are added while they are set:
SEEDS=''          # the default of --seeds, if not "1 2 3"
VARY=''           # the default of --vary; only such runs take --vary and --env-ids
BEST_OF=''        # take the tuned flags of the best run whose name starts with this
DEFAULT_SUFFIX='' # the value of @best if there is no such run
EVALUATE=''       # episodes to evaluate on unseen seeds, once a run has finished
MINIMAL=''        # leave out what the assignment does not ask for

PENDULUM=(--env-id InvertedPendulum-v5 --total-timesteps 30000 --eval-frequency 1000 --eval-episodes 5)
HALF_CHEETAH=(--env-id HalfCheetah-v5 --total-timesteps 300000)

sweep_q1() {
  train dqn_atari.py q1 --env-id MsPacman-v0
}

sweep_q2() {
  train dqn_lunar.py 'q2_dqn_@seed' --env-id LunarLander-v3
  train dqn_lunar.py 'q2_doubledqn_@seed' --env-id LunarLander-v3 --double-q
}

sweep_q3() {
  local VARY="gamma 0.99 0.9 0.98 0.999"
  train dqn_lunar.py 'q3_hparam@index' --env-id LunarLander-v3
}

sweep_q4() {
  for rate in 1e-3 1e-4 1e-2; do
    train ddpg_continuous.py "q4_ddpg_up1_lr$rate" "${PENDULUM[@]}" --learning-rate "$rate"
  done
  for updates in 2 4; do
    train ddpg_continuous.py "q4_ddpg_up${updates}_lr1e-3" "${PENDULUM[@]}" --updates-per-step "$updates"
  done
  train ddpg_continuous.py q4_ddpg_up1_lr1e-3_actorlr1e-4 "${PENDULUM[@]}" --actor-learning-rate 1e-4
  train ddpg_continuous.py q4_ddpg_up1_lr1e-3_criticlr1e-4 "${PENDULUM[@]}" --critic-learning-rate 1e-4
  train ddpg_continuous.py q4_ddpg_up1_lr1e-3_actorevery4 "${PENDULUM[@]}" --policy-frequency 4
}

sweep_q5() {
  local BEST_OF=q4_ddpg_ DEFAULT_SUFFIX=up1_lr1e-3
  train ddpg_continuous.py 'q5_ddpg_hard_@best' "${HALF_CHEETAH[@]}"
}

sweep_q6() {
  for rho in 0.2 0.05 0.5; do
    train td3_continuous.py "q6_td3_shape256x256_rho$rho" "${PENDULUM[@]}" --policy-noise "$rho"
  done
  train td3_continuous.py q6_td3_shape64x64_rho0.2 "${PENDULUM[@]}" --critic-hidden-sizes 64 64
  train td3_continuous.py q6_td3_shape256x256x256_rho0.2 "${PENDULUM[@]}" --critic-hidden-sizes 256 256 256
  for delay in 1 4; do
    train td3_continuous.py "q6_td3_shape256x256_rho0.2_up$delay" "${PENDULUM[@]}" --policy-frequency "$delay"
  done
}

sweep_q7() {
  local BEST_OF=q6_td3_ DEFAULT_SUFFIX=shape256x256_rho0.2
  train td3_continuous.py 'q7_td3_@best' "${HALF_CHEETAH[@]}"
  [ -z "$MINIMAL" ] || return 0
  BEST_OF='' # The best of q6 may already lack one of TD3's three components, so the ablations start from the defaults.
  local ablation_flags=(--env-id HalfCheetah-v5 --total-timesteps 100000)
  train td3_continuous.py q7_td3_whole "${ablation_flags[@]}"
  train td3_continuous.py q7_td3_no_twin "${ablation_flags[@]}" --num-critics 1
  train td3_continuous.py q7_td3_no_smoothing "${ablation_flags[@]}" --policy-noise 0
  train td3_continuous.py q7_td3_no_delay "${ablation_flags[@]}" --policy-frequency 1
}

sweep_compare() {
  local EVALUATE=1000
  # The defaults evict transitions and update the target network sooner, which suits LunarLander.
  local stable_flags=(--buffer-size 100000 --target-network-frequency 250)
  add_dqn_pair --env-id gridworld:GridWorld-v0 --total-timesteps 20000 "${stable_flags[@]}" \
    --exploration-fraction 0.5 --end-e 0.1 --eval-frequency 1000 --eval-episodes 1
  # Transitions are stochastic and the action gap is about 0.01, so large batches are needed to average the noise.
  add_dqn_pair --env-id FrozenLake-v1 --total-timesteps 100000 "${stable_flags[@]}" \
    --exploration-fraction 0.2 --end-e 0.2 --hidden-sizes 64 --no-layer-norm --batch-size 1024 --train-frequency 8 \
    --learning-rate 3e-4 --eval-episodes 300
  add_dqn_pair --env-id CartPole-v1 --total-timesteps 80000 "${stable_flags[@]}" --gamma 0.995 --exploration-fraction 0.1
  add_dqn_pair --env-id LunarLander-v3 --total-timesteps 200000 --target-network-frequency 100 --eval-episodes 3
}

add_dqn_pair() { # One environment, since these figures show episodes in the order in which they were played.
  local single_env_flags=(--num-envs 1 --batch-size 64 --train-frequency 2)
  train dqn_lunar.py compare_dqn "${single_env_flags[@]}" "$@"
  train dqn_lunar.py compare_doubledqn "${single_env_flags[@]}" "$@" --double-q
}

sweep_td7() { # Each algorithm with its defaults.
  for algorithm in td7 td3 ddpg sac; do
    train "${algorithm}_continuous.py" "td7_$algorithm" "${HALF_CHEETAH[@]}"
  done
  for env in Hopper-v5 Walker2d-v5; do
    train td7_continuous.py td7_td7 --env-id "$env" --total-timesteps 300000
  done
  local SEEDS=1
  for env in Ant-v5 Humanoid-v5; do
    train td7_continuous.py td7_td7 --env-id "$env" --total-timesteps 300000
    train sac_continuous.py td7_sac --env-id "$env" --total-timesteps 300000
  done
}

sweep_all() {
  for question in q1 q2 q3 q4 q6 compare q5 q7 td7; do "sweep_$question"; done
}

sweep_assignment() { # The minimum that the questions ask for: one seed, but three in q2.
  local MINIMAL=yes SEEDS=1
  # Runs start in this order. The longest dependency chains come first, so that no core idles at the end.
  for question in q6 q7 q4 q5 q1 q3; do "sweep_$question"; done
  SEEDS='' sweep_q2
}

# ---- Helpers: send every sweep to Python, as NUL-terminated FIELD=VALUE entries for JobTemplate in sweep/plan.py ----

train() {
  local flag
  ENTRIES+=("script=$1" "name=$2" "seeds=$SEEDS" "vary=$VARY" "evaluate=$EVALUATE")
  ENTRIES+=("best_of=$BEST_OF" "default_suffix=$DEFAULT_SUFFIX")
  for flag in "${@:3}"; do ENTRIES+=("flag=$flag"); done
}

ENTRIES=()
for function_name in $(compgen -A function sweep_); do
  ENTRIES+=("sweep=${function_name#sweep_}")
  "$function_name"
done

ROOT=$(cd "$(dirname "$0")/.." && pwd)
[ -n "$PYTHON" ] || [ -n "$VIRTUAL_ENV" ] || [ ! -x "$ROOT/.venv/bin/python" ] || PYTHON=$ROOT/.venv/bin/python
if ! "${PYTHON:=python3}" -c 'import tyro' 2>/dev/null; then
  echo "Error: $PYTHON lacks offpolicy's dependencies. Run make setup first." >&2
  exit 2
fi
exec "$PYTHON" "$ROOT/benchmark/sweep/__main__.py" "$@" < <(printf '%s\0' "${ENTRIES[@]}")
