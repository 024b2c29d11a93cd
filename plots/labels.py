"""Give each group the shortest label that distinguishes it from the others."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from .errors import InputError
from .flags import format_flags
from .groups import RunGroup
from .runs import Run


def describe_extension(run: Run) -> str:
    """An extended run keeps the schedules of its first length, so it differs from one that began as long."""
    planned_steps = run.config.get("planned_steps")
    if not planned_steps or planned_steps == run.flags.get("total_timesteps"):
        return ""
    return f"extended from {planned_steps:,} steps"


# For groups whose flags are equal, in order of preference.
LABEL_DISAMBIGUATORS: list[Callable[[Run], str]] = [
    lambda run: run.name,
    lambda run: f"script {run.config['script_hash'][:6]}" if run.config else "",
    lambda run: f"environment {run.code_versions[0]['hash'][:6]}" if run.config else "",
    describe_extension,
    lambda run: " then ".join(f"code {version['hash'][:6]}" for version in run.code_versions[1:]),
    lambda run: run.path.name if run.path.is_file() else "",
    lambda run: f"in {(run.naming_root or run.path.parent).name}",
    lambda run: str(run.path),
]


def find_duplicate_indices(keys: Iterable[object]) -> list[list[int]]:
    """The indices of each key that occurs more than once."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return [indices for indices in indices_by_key.values() if len(indices) > 1]


def describe_differences(groups: list[RunGroup]) -> list[str]:
    """For each group, the flags that distinguish it from the others, and its origin where flags are not enough."""
    names = dict.fromkeys(name for group in groups for name in group.runs[0].experiment_flags)
    varied = [name for name in names if len({str(group.flags.get(name)) for group in groups}) > 1]
    texts = [format_flags({name: group.flags[name] for name in varied if name in group.flags}) for group in groups]
    for describe in LABEL_DISAMBIGUATORS:
        labels = [replace(group, detail=text).label for group, text in zip(groups, texts, strict=True)]
        for indices in find_duplicate_indices(labels):
            origins = {index: describe(groups[index].runs[0]) for index in indices}
            if len(set(origins.values())) > 1:
                for index, origin in origins.items():
                    texts[index] = ", ".join(filter(None, [texts[index], origin]))
    return texts


def disambiguate_labels(groups: list[RunGroup]) -> list[RunGroup]:
    groups = [replace(group, detail="") for group in groups]
    for indices in find_duplicate_indices((group.env, group.title) for group in groups):
        for index, text in zip(indices, describe_differences([groups[index] for index in indices]), strict=True):
            groups[index].detail = text
    return groups


def set_titles(groups: list[RunGroup], titles: Iterable[str]) -> list[RunGroup]:
    return disambiguate_labels([replace(group, title=title) for group, title in zip(groups, titles, strict=True)])


def apply_user_labels(groups: list[RunGroup], labels: list[str], runs_by_root: list[list[Run]]) -> list[RunGroup]:
    """Apply --label: NAME=TEXT for any of the groups, or else a plain text for each list in `runs_by_root`."""
    names = sorted({group.name for group in groups})
    renames, plain_labels = {}, []
    for text in labels:
        if name := max((name for name in names if text.startswith(f"{name}=")), key=len, default=""):
            renames[name] = text.removeprefix(f"{name}=")
        else:
            plain_labels.append(text)
    if not plain_labels:
        return set_titles(groups, (renames.get(group.name, group.name) for group in groups))
    choices = ", ".join(names)
    if unknown := [text for text in plain_labels if re.search(r"\S=", text)]:
        raise InputError(f"--label {unknown[0]!r} names no configuration. Give NAME=TEXT for any of: {choices}")
    if renames or len(plain_labels) != len(runs_by_root):
        raise InputError(f"give a --label for each RUNS, or NAME=TEXT for any of: {choices}")
    texts = {run.path: text for runs, text in zip(runs_by_root, plain_labels, strict=True) for run in runs}
    titles = []
    for group in groups:
        group_texts = list(dict.fromkeys(texts[run.path] for run in group.runs))
        if len(group_texts) > 1:
            raise InputError(
                f"--label {group_texts[0]!r} and {group_texts[1]!r} name seeds of one configuration, {group.name}. "
                f"Give them one label, as in --label {group.name}=TEXT."
            )
        titles.append(group_texts[0])
    return set_titles(groups, titles)
