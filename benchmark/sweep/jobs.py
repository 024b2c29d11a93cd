"""One planned run of a sweep: its flags, its memory, and the command that it needs next."""

import contextlib
import hashlib
import io
import json
import re
import sys
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from benchmark.sweep import scripts
from benchmark.sweep.resources import PROCESS_GIGABYTES
from benchmark.sweep.run_index import RunIndex, try_read_config
from benchmark.sweep.tuning import select_best_configuration
from plots.flags import is_smoke_run
from plots.readers.native import read_final_evaluations, read_source_files
from plots.runs import get_code_versions


@dataclass
class Job:
    script: Path
    exp_name: str
    seed: str
    runs_dir: str
    flags: list[str] = field(default_factory=list)  # They end the command line, so they override the fields above.
    best_of: str = ""  # the name prefix of the runs whose best configuration it takes
    default_suffix: str = ""  # replaces @best in exp_name if there are no such runs
    evaluation_episodes: int = 0  # for an --evaluate after training
    parse_error: str = field(default="", compare=False, init=False)

    def to_json(self) -> str:
        return json.dumps({item.name: getattr(self, item.name) for item in fields(self) if item.init}, default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        return cls(**(values | {"script": Path(values["script"])}))

    @property
    def argv(self) -> list[str]:
        return [f"--exp-name={self.exp_name}", "--seed", self.seed, "--runs-dir", self.runs_dir, *self.flags]

    @cached_property
    def parsed_args(self) -> Any:
        """The script's Args. None if the script rejects the flags, in which case that run fails by itself."""
        try:
            with contextlib.redirect_stderr(io.StringIO()) as stderr:
                return scripts.import_script(self.script).parse_args(self.argv)
        except (Exception, SystemExit) as error:
            self.parse_error = stderr.getvalue() or f"{type(error).__name__}: {error}"
            return None

    @cached_property
    def args(self) -> dict[str, Any]:
        return scripts.serialize_args(self.parsed_args) if self.parsed_args else {}

    @property
    def name(self) -> str:
        exp_name = self.args.get("exp_name", self.exp_name)
        return f"{exp_name} on {self.args.get('env_id', '?')}, seed {self.args.get('seed', self.seed)}"

    @property
    def runs_directory(self) -> Path:
        return Path(self.args.get("runs_dir", self.runs_dir)).expanduser()

    @property
    def step_bytes(self) -> int | None:
        if not self.args:
            return None
        return scripts.estimate_step_bytes(self.script, self.args["env_id"], json.dumps(self.args["env_kwargs"]))

    def estimate_gigabytes(self, full_buffer: bool = False) -> float:
        """The part of the replay buffer that a run never fills takes no memory."""
        stored_steps = self.args.get("buffer_size", 0)
        if not full_buffer:
            stored_steps = min(stored_steps, self.args.get("total_timesteps", 0))
        return PROCESS_GIGABYTES + stored_steps * (self.step_bytes or 0) / 1e9

    def depends_on(self, other: "Job") -> bool:
        return bool(self.best_of) and other.name.startswith(self.best_of)

    def resolve_best(self) -> Self:
        """The job with the name and tuned flags of the best run that it depends on."""
        if not self.best_of:
            return self
        smoke = is_smoke_run(self.args)
        suffix, flags = select_best_configuration(self.best_of, self.default_suffix, self.runs_directory, smoke)
        return replace(self, exp_name=self.exp_name.replace("@best", suffix), flags=flags + self.flags, best_of="")

    def has_same_code(self, directory: Path, config: dict[str, Any]) -> bool:
        if config["script_hash"] != hashlib.sha256(self.script.read_bytes()).hexdigest():
            return False
        if len(get_code_versions(config)) > 1:  # Resumed by edited code, it is a run of neither version.
            return False
        stored = {name: code for name, code in read_source_files(directory).items() if name.startswith("environment/")}
        return stored == scripts.collect_environment_sources(self.script, self.parsed_args)

    def find_existing_run(self, index: RunIndex) -> Path | None:
        """A run with the same code and flags: a finished one, or else one to resume."""
        if not self.args:
            return None
        runtime_flags = scripts.get_runtime_flags(self.script)
        flags = {name: value for name, value in self.args.items() if name not in runtime_flags}
        matches = []
        for directory in sorted(index.find_runs(self.runs_directory, flags), reverse=True):
            config = try_read_config(directory)  # Again, since a resume rewrites it.
            lengths = {config["planned_steps"], config["args"]["total_timesteps"]} if config else None
            if lengths == {flags["total_timesteps"]} and self.has_same_code(directory, config):
                matches.append(directory)
        markers = ["result.json", "checkpoint.pt"]
        return next((directory for name in markers for directory in matches if (directory / name).exists()), None)

    def needs_evaluation(self, directory: Path) -> bool:
        if not self.evaluation_episodes or not (directory / "model.pt").exists():
            return False
        return not any(
            evaluation["eval_episodes"] == self.evaluation_episodes
            and evaluation.get("eval_epsilon") == self.args.get("eval_epsilon")
            for evaluation in read_final_evaluations(directory)
        )

    def get_next_command(self, index: RunIndex, cpu_count: int = 1) -> list[str] | None:
        """The command that trains, resumes or evaluates the run; or None if all is done."""
        program = [sys.executable, str(self.script)]
        argv = self.argv
        # By default, each run's emulators would use every core.
        if "env_threads" in self.args and not any(re.match(r"--env[-_]threads(=|$)", flag) for flag in self.flags):
            argv += ["--env-threads", str(cpu_count)]
        directory = self.find_existing_run(index)
        if directory is None:
            return [*program, *argv]
        if not (directory / "result.json").exists():
            return [*program, *argv, "--resume", str(directory)]
        if self.needs_evaluation(directory):
            return [*program, "--evaluate", str(directory), "--eval-episodes", str(self.evaluation_episodes)]
        return None

    def is_pending(self, index: RunIndex) -> bool:
        return bool(self.best_of or self.get_next_command(index))
