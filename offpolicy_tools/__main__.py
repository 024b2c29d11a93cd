"""python -m offpolicy_tools export RUN --out policy.onnx"""

import argparse
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import gymnasium as gym

from .export import export_policy
from .stored_runs import StoredRun, open_run


def find_script(stored: StoredRun) -> Path:
    """Prefer the run's own copy. One from an earlier format cannot be called, and a copied model has none."""
    versions, own_copy = stored.config.get("code", []), stored.directory / "script.py"
    if len(versions) > 1:
        own_copy = stored.directory / f"code-{versions[-1]['hash'][:6]}" / "script.py"
    if own_copy.exists() and stored.config["format"] >= 3:
        return own_copy
    for directory in Path.cwd(), Path(__file__).parent.parent:
        if (path := directory / Path(stored.config["script"]).name).exists():
            return path
    raise gym.error.Error(f"cannot find {stored.config['script']}, which trained this model. Give it with --script.")


def import_script(path: Path) -> ModuleType:
    if not path.is_file() or b"def call_tool(" not in path.read_bytes():  # Importing another script might run it.
        raise gym.error.Error(f"{path} is not a training script of format 3 or later. Give one with --script.")
    spec = importlib.util.spec_from_file_location("training_script", path)
    assert spec and spec.loader
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m offpolicy_tools")
    export = parser.add_subparsers(required=True).add_parser("export", help="write a policy as ONNX or torch.export")
    export.add_argument("run", type=Path, metavar="RUN", help="a run directory, or a model file")
    export.add_argument("--out", type=Path, required=True, metavar="FILE", help="policy.onnx or policy.pt2")
    export.add_argument("--script", type=Path, help="the script that defines the networks; by default the run's copy")
    args = parser.parse_args(argv)
    try:
        script = import_script(args.script or find_script(open_run(args.run)))
        inputs = export_policy(script, args.run, args.out.expanduser())
    except (gym.error.Error, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
    print(f"Wrote {args.out}")
    for name, example in inputs.items():
        print(f"Input {name}: {example.numpy().dtype}, shape ({', '.join(map(str, ['batch', *example.shape[1:]]))})")


if __name__ == "__main__":
    main()
