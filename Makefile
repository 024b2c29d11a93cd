BIN = .venv/bin
UV ?= $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: setup demo test test-cuda check-gpu test-slurm lint figures

setup: .venv/installed

# uv finds or downloads the interpreter in .python-version; PYTHON=3.12 selects another.
# Where PYTHONDONTWRITEBYTECODE is set, as in many images, --compile-bytecode halves a script's start-up time.
.venv/installed: pyproject.toml constraints.txt .python-version
	@command -v g++ >/dev/null || { echo "g++ is required to build Box2D and to compile updates: apt install g++" >&2; exit 1; }
	@command -v "$(UV)" >/dev/null || python3 -m pip install --quiet --target .uv uv
	"$(UV)" venv --quiet --seed --allow-existing $(if $(PYTHON),--python $(PYTHON)) .venv
	"$(UV)" pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt --editable '.[box2d,dev]'
	touch $@

demo: setup
	$(BIN)/python demo.py

test: setup
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

test-cuda: setup
	$(BIN)/python -m pytest tests/scripts/test_cuda.py

check-gpu: setup
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no CUDA GPU'"
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 12 tests/scripts/test_cuda.py
	$(BIN)/python benchmark/performance/speed.py --cuda --all-cores --rounds 1 --skip sb3 --workloads atari-defaults td3
	$(BIN)/python dqn_atari.py --total-timesteps 3e5 --exp-name gpu_check

test-slurm: setup
	bash tests/slurm.sh

figures: setup
	$(BIN)/python -m plots report benchmark/results --out docs/figures
	$(BIN)/python -m plots curves benchmark/results/*__q2_* \
		benchmark/results/*__q4_ddpg_up1_lr1e-3__* benchmark/results/*__q6_td3_shape256x256_rho0.2__* \
		--tag eval/mean_return --out docs/figures/overview.png \
		--label q2_dqn=DQN q2_doubledqn="Double DQN" q4_ddpg_up1_lr1e-3=DDPG q6_td3_shape256x256_rho0.2=TD3
	$(BIN)/python -m plots curves benchmark/results/MsPacman* --out docs/figures/pacman_best.png \
		--label q1=DQN pacman_double="Double DQN" pacman_best="The best flags" pacman_short="The best flags, planned for 300k steps"
	rm -f docs/figures/td7_*.png
	$(BIN)/python -m plots curves benchmark/results/*__td7_* --tag eval/mean_return --columns 2 --out docs/figures/td7.png \
		--label td7_td7=TD7 td7_ddpg=DDPG td7_td3=TD3 td7_sac=SAC
	$(BIN)/python -m plots curves benchmark/results/*__games_* --out docs/figures/games.png \
		--label games_default="The defaults" games_best="The best flags"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck .ci/run benchmark/*.sh tests/*.sh
