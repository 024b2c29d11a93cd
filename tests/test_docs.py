"""The docs stay true to the code. Run as a program, this file writes docs/flags.md."""

import dataclasses
import importlib
import json
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
COLUMNS = {"dqn_atari": "Atari", "dqn_lunar": "Lunar", "ddpg_continuous": "DDPG", "td3_continuous": "TD3"}
COLUMNS |= {"td7_continuous": "TD7", "sac_continuous": "SAC"}
OPENING = """# Flags

Each script's defaults, as its `--help` gives them; an empty cell means that the script lacks the flag. Counts take
`1000000`, `1_000_000` and `1e6`. A switch is turned off by `--no-`, as in `--no-compile`. Step counts are summed over
environments, and noise is in units of half the action range, per axis. The spelling of a W&B sweep agent is read too:
`--double_q=True`, `--hidden_sizes=[64, 64]`.

"""


def read_flags(name):
    """Each flag's help and default."""
    helps = dict(re.findall(r"(?m)^    (\w+): .*  # (.*)", (ROOT / f"{name}.py").read_text()))
    defaults = dataclasses.asdict(importlib.import_module(name).Args())
    shown = {k: " ".join(map(str, x)) if isinstance(x, tuple) else str(x) for k, x in defaults.items()}
    return {f"--{field.replace('_', '-')}": (helps[field], shown[field]) for field in defaults}


def format_flags_page():
    scripts = [read_flags(name) for name in COLUMNS]
    lines = [f"| Flag | Meaning | {' | '.join(COLUMNS.values())} |", "|---" * (2 + len(COLUMNS)) + "|"]
    for flag in sorted({flag for script in scripts for flag in script}):
        users = {}
        for column, script in zip(COLUMNS.values(), scripts, strict=True):
            if flag in script:
                users.setdefault(script[flag][0], []).append(column)
        meaning = "<br>".join(f"{', '.join(who)}: " * (len(users) > 1) + text for text, who in users.items())
        defaults = [script[flag][1] if flag in script else "" for script in scripts]
        lines.append(f"| `{flag}` | {meaning} | {' | '.join(defaults)} |")
    return OPENING + "\n".join(lines) + "\n"


def test_flags_page_is_current():
    assert (ROOT / "docs/flags.md").read_text() == format_flags_page()


def test_flags_page_matches_help(script, capsys):
    with pytest.raises(SystemExit):
        script.parse_args(["--help"])
    printed = re.sub(r"[\s│]", "", capsys.readouterr().out)
    for flag, (meaning, _) in read_flags(script.__name__).items():
        assert flag in printed and meaning.replace(" ", "") in printed


def test_published_changed_flags_match_the_current_defaults(script):
    """Captions and the choice of the best setting read `changed`, so a new default must be carried into it."""
    defaults = json.loads(json.dumps(dataclasses.asdict(script.Args()), default=str))
    settings = defaults.keys() - script.RUNTIME_FLAGS - {"seed", "exp_name", "env_id"}
    configs = [json.loads(path.read_bytes()) for path in ROOT.glob("benchmark/results/*/config.json")]
    assert configs
    for config in (config for config in configs if config["script"] == f"{script.__name__}.py"):
        flags = {"num_envs": 1} | config["args"]  # Format 2 has no num_envs.
        assert config["changed"] == {k: x for k, x in flags.items() if k in settings and x != defaults[k]}


def test_links_resolve():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    prose = {page: re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text()) for page in pages}  # Code holds examples.
    links = [page.parent / to for page in pages for to in re.findall(r"\]\((?!http|#)([^)#]+)", prose[page])]
    assert links and not [link for link in links if not link.exists()]


if __name__ == "__main__":
    sys.path.append(str(ROOT))
    (ROOT / "docs/flags.md").write_text(format_flags_page())
