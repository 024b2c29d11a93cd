#!/usr/bin/env bash
# Install the last commit outside the checkout, from a git URL and from a wheel, and use its commands.
# With the wheel, run the entire study with --smoke, through to the report and the bundle.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/a directory"
cd "$work/a directory"

git clone --quiet "$root" "$work/source"
"$root/.venv/bin/python" -m build --wheel --outdir "$work" "$work/source" >/dev/null
"$root/.venv/bin/python" -m venv "$work/venv"
export PATH="$work/venv/bin:$PATH"

short_run=(--total-timesteps 100 --learning-starts 80 --buffer-size 200 --eval-episodes 1 --no-compile --runs-dir own)
for source in "git+file://$work/source" "$work"/offpolicy-*.whl; do
  pip install --quiet --constraint "$root/constraints.txt" "$source"
  for command in dqn-atari ddpg-continuous td3-continuous td7-continuous sac-continuous; do
    "$command" "${short_run[@]}"
  done
  python -c 'from importlib.util import find_spec; assert not any(map(find_spec, ["plots", "benchmark", "tests"]))'
  [[ $source == *.whl ]] || pip uninstall --quiet --yes offpolicy
done

# Python 3.14 has no Box2D wheel, so the install above omits it. The command in the error message must install it.
if dqn-lunar "${short_run[@]}" 2>error.log; then exit 1; fi
bash -c "$(sed -n 's/.*requires Box2D.* run: //p' error.log)" >/dev/null
dqn-lunar "${short_run[@]}"
[ "$(find own -name result.json | wc -l)" -eq 11 ]

offpolicy-sweep all --smoke --runs-dir "my runs"
offpolicy-plots report "my runs" --out report --published | tee report.log
if grep -q Missing report.log; then exit 1; fi
offpolicy-plots bundle "my runs" --out submit.zip

# The bundle's own README must be true: its code draws the report from its data, and plans the same runs.
python -m zipfile -e submit.zip handed-in
(cd handed-in && bash -c "$(grep '^python -m plots .* data ' README.md)")
[ "$(find handed-in/report -name '*.png' | wc -l)" -eq 16 ]
[ -f handed-in/offpolicy_tools/__init__.py ]
[[ $(bash handed-in/benchmark/sweep.sh q1 --dry-run) == *handed-in/dqn_atari.py* ]]
cmp handed-in/LICENSE "$root/LICENSE"
grep -q ^torch handed-in/requirements.txt
pip install --quiet --no-index --requirement handed-in/requirements.txt
echo "The installed commands work."
