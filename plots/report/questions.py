"""The study's figures: what each question draws for one environment, and what its caption says."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..curves import average_seeds, draw_curves, draw_line, get_curves
from ..figures import add_legend, assign_styles, create_subplots
from ..flags import Q4_FLAGS, Q6_FLAGS, affects_training, format_flags
from ..groups import RunGroup
from ..labels import describe_differences, set_titles
from ..scores import compute_best_mean, describe_best_groups, select_best_groups
from ..statistics import compute_confidence_interval, is_tie
from ..tags import EPISODE_RETURN_TAG, EVAL_RETURN_TAG, MEAN_RETURN_TAG, Q_BIAS_TAG
from .captions import (
    CaptionedFigure,
    Columns,
    build_captioned_figure,
    build_score_columns,
    build_solve_columns,
    describe_difference,
    describe_spread,
    format_score_cell,
    get_scores_at,
)
from .compare import build_comparison_figure, read_test_returns
from .study import Study

HYPERPARAMETER_REASONS = {
    "gamma": "the discount sets the effective horizon, and so the weight of delayed rewards",
    "learning_rate": "it trades the speed of fitting each target against noise in Q",
    "target_network_frequency": "each target update propagates values one step further back",
    "n_step": "longer returns propagate rewards sooner, but add off-policy bias",
}


def title_by_algorithm(groups: list[RunGroup]) -> list[RunGroup]:
    titled = set_titles(groups, (group.algorithm or group.name for group in groups))
    return sorted(titled, key=lambda group: group.title)


def title_by_flags(groups: list[RunGroup]) -> list[RunGroup]:
    """As in "TD3 --policy-frequency 1". Groups that would get the same title keep their names."""
    titles = []
    for group in groups:
        flags = {name: value for name, value in group.changed_flags.items() if affects_training(name)}
        titles.append(f"{group.algorithm or group.name} {format_flags(flags)}".strip())
    unique_titles = [
        title if titles.count(title) == 1 else group.name for group, title in zip(groups, titles, strict=True)
    ]
    return set_titles(groups, unique_titles)


def build_q1_figure(name: str, groups: list[RunGroup], study: Study) -> CaptionedFigure:
    figure, (axes,) = create_subplots(1)
    drawn_groups = study.add_published_groups(groups)
    styles = assign_styles(drawn_groups)
    draw_curves(axes, drawn_groups, MEAN_RETURN_TAG, styles)
    for group in groups:
        if curves := [compute_best_mean(curve) for curve in get_curves(group, EPISODE_RETURN_TAG)]:
            style = styles[group.label] | {"linestyle": ":"}
            draw_line(axes, average_seeds(curves), f"{group.label}, best so far", style)
    add_legend(axes)
    summary = f"DQN on {groups[0].env}: the mean return of the last 100 training episodes, and its maximum so far"
    return build_captioned_figure(name, figure, groups, build_score_columns(groups, EPISODE_RETURN_TAG), summary)


def build_q2_figure(name: str, groups: list[RunGroup], study: Study) -> CaptionedFigure:
    groups = title_by_algorithm(groups)
    env = groups[0].env
    figure, (return_axes, bias_axes) = create_subplots(2)
    drawn_groups = study.add_published_groups(groups)
    draw_curves(return_axes, drawn_groups, MEAN_RETURN_TAG)
    draw_curves(bias_axes, drawn_groups, Q_BIAS_TAG)
    columns = build_score_columns(groups, EPISODE_RETURN_TAG) | build_solve_columns(env)
    columns |= build_score_columns(groups, Q_BIAS_TAG)
    summary = f"DQN and Double DQN on {env}: the training return, and the overestimation of Q"
    difference = describe_difference(groups, EPISODE_RETURN_TAG)
    return build_captioned_figure(name, figure, groups, columns, summary, difference)


def build_q3_figure(name: str, groups: list[RunGroup], study: Study) -> CaptionedFigure:
    differences = describe_differences(groups)
    groups = set_titles(groups, (text or group.name for group, text in zip(groups, differences, strict=True)))
    env = groups[0].env
    figure, (axes,) = create_subplots(1)
    draw_curves(axes, study.add_published_groups(groups), MEAN_RETURN_TAG)
    reasons = "; ".join(
        f"--{flag.replace('_', '-')} is varied because {reason}"
        for flag, reason in HYPERPARAMETER_REASONS.items()
        if len({group.flags.get(flag) for group in groups}) > 1
    )
    summary = ": ".join(filter(None, [f"Hyperparameter sensitivity of DQN on {env}", reasons]))
    columns = build_score_columns(groups, EPISODE_RETURN_TAG) | build_solve_columns(env)
    return build_captioned_figure(name, figure, groups, columns, summary, describe_spread(groups, EPISODE_RETURN_TAG))


def select_single_flag_variants(groups: list[RunGroup], flags: dict[str, str]) -> dict[str, list[RunGroup]]:
    """For each flag, the groups that have the most common value of every other flag."""
    common = {flag: Counter(str(group.flags.get(flag)) for group in groups).most_common(1)[0][0] for flag in flags}

    def find_uncommon_flags(group: RunGroup) -> set[str]:
        return {flag for flag in flags if str(group.flags.get(flag)) != common[flag]}

    ordered = sorted(groups, key=lambda group: len(find_uncommon_flags(group)))
    variants = {flag: [group for group in ordered if find_uncommon_flags(group) <= {flag}] for flag in flags}
    varied = {flag: members for flag, members in variants.items() if any(map(find_uncommon_flags, members))}
    return varied or {next(iter(flags)): ordered}


def build_tuning_figure(flags: dict[str, str], name: str, groups: list[RunGroup], study: Study) -> CaptionedFigure:
    env = groups[0].env
    variants = select_single_flag_variants(groups, flags)
    # In at most two rows, so that the figure and its table fit one page.
    column_count, subplot_size = (2, (4.8, 4.0)) if len(variants) <= 4 else (3, (3.3, 3.8))
    figure, subplots = create_subplots(len(variants), column_count, subplot_size)
    for axes, (flag, members) in zip(subplots, variants.items(), strict=True):
        titles = [format_flags({flag: group.flags.get(flag)}).replace("None", "unset") for group in members]
        draw_curves(axes, study.add_published_groups(set_titles(members, titles)), EVAL_RETURN_TAG)
        axes.set_title(flags[flag])
    figure.suptitle(env)
    best, reason = select_best_groups(groups)
    columns = build_solve_columns(env) | build_score_columns(groups, EVAL_RETURN_TAG)
    summary = f"{groups[0].algorithm} on {env}, with one flag varied at a time"
    ranking = describe_best_groups([group.label for group in best], reason)
    return build_captioned_figure(name, figure, groups, columns, summary, ranking)


def describe_tuning_source(group: RunGroup, study: Study, question: str, tuned_flags: dict[str, str]) -> str:
    """A clause that names the configuration of `question` whose values of `tuned_flags` the group has."""
    candidates, title = study[question], question.upper()
    values = {flag: group.flags.get(flag) for flag in tuned_flags}
    flags = format_flags({flag: value for flag, value in group.changed_flags.items() if flag in tuned_flags})
    matches = [other.label for other in candidates if all(other.flags.get(flag) == values[flag] for flag in values)]
    if not matches:
        return f"{group.label} uses {flags}, which no {title} run in this report has" if flags else ""
    best_labels = [other.label for other in select_best_groups(candidates)[0]]
    if matches[0] not in best_labels:
        rank = f"not the best there, which is {best_labels[0]}"
    else:
        rank = "tied for best there" if len(best_labels) > 1 else "the best there"
    return f"{group.label} uses {title}'s configuration {matches[0]} ({flags or 'the defaults'}), {rank}"


def build_q5_figure(name: str, groups: list[RunGroup], study: Study) -> CaptionedFigure:
    groups = title_by_flags(groups)
    figure, (axes,) = create_subplots(1)
    draw_curves(axes, study.add_published_groups(groups), EVAL_RETURN_TAG)
    summary = f"DDPG on {groups[0].env}, evaluated without exploration noise"
    sources = [describe_tuning_source(group, study, "q4", Q4_FLAGS) for group in groups]
    return build_captioned_figure(name, figure, groups, build_score_columns(groups, EVAL_RETURN_TAG), summary, *sources)


def describe_ablations(control: RunGroup, ablations: list[RunGroup]) -> tuple[Columns, str]:
    """The effect of each ablation at the length of the shortest run, as a column and as a clause."""
    groups = [control, *ablations]
    steps = min(group.steps for group in groups)
    control_scores = get_scores_at(control, EVAL_RETURN_TAG, groups, steps)
    changes = {
        group.label: compute_confidence_interval(get_scores_at(group, EVAL_RETURN_TAG, groups, steps), control_scores)
        for group in ablations
    }
    significant = {
        "worse": [label for label, change in changes.items() if change.high < 0],
        "better": [label for label, change in changes.items() if change.low > 0],
    }
    if any(significant.values()):
        effects = [f"{direction} {' and '.join(labels)}" for direction, labels in significant.items() if labels]
        finding = f"TD3 is significantly {', and '.join(effects)}"
    elif all(change.has_interval for change in changes.values()):
        finding = "no ablation has a statistically significant effect"
    else:
        lowest_change = min(change.value for change in changes.values())
        lowest = [label for label, change in changes.items() if is_tie(change.value, lowest_change)]
        finding = f"the mean is lowest {' and '.join(lowest)}{' (a tie)' if len(lowest) > 1 else ''}"
        finding = finding if lowest_change < 0 else "no ablation lowers the mean"
        finding += ", with too few seeds for a confidence interval"
    heading = f"Change from {control.label} at step {steps:,}"
    return {heading: lambda group: [str(changes.get(group.label, ""))]}, f"at step {steps:,}, {finding}"


def build_q7_figure(name: str, groups: list[RunGroup], study: Study) -> CaptionedFigure:
    env = groups[0].env
    controls = [group for group in groups if group.name.endswith("_whole")]
    controls = set_titles(controls, ["full TD3"] * len(controls))
    ablations = [group for group in groups if "_no_" in group.name]
    ablations = set_titles(ablations, (f"without {group.name.split('_no_')[1]}" for group in ablations))
    tuned = [group for group in groups if "_no_" not in group.name and not group.name.endswith("_whole")]
    ddpg = [group for group in study["q5"] if group.env == env]
    compared = title_by_flags(ddpg + tuned) + ([] if tuned else controls)
    if ablations and not ddpg and not tuned:
        compared = []  # The control alone would only repeat a line of the other subplot.
    listed = list({group.label: group for group in compared + controls + ablations}.values())
    columns = build_score_columns(listed, EVAL_RETURN_TAG)
    sources = [describe_tuning_source(group, study, "q6", Q6_FLAGS) for group in compared[len(ddpg) :] if tuned]
    clauses = ["; ".join(filter(None, [f"TD3 on {env}", *sources])), describe_difference(compared, EVAL_RETURN_TAG)]

    figure, subplots = create_subplots(bool(compared) + bool(ablations))
    figure.suptitle(env)
    if compared:
        draw_curves(subplots[0], study.add_published_groups(compared), EVAL_RETURN_TAG)
        subplots[0].set_title("TD3 against DDPG" if ddpg else "TD3")
    if ablations:
        references = controls or title_by_flags(tuned)
        draw_curves(subplots[-1], references + ablations, EVAL_RETURN_TAG)
        steps = min(group.steps for group in references + ablations)
        subplots[-1].set(xlim=(0, steps * 1.02), title="Ablations of TD3")
        if references:
            change_columns, finding = describe_ablations(references[0], ablations)
            columns |= change_columns
            clauses.append(finding)
    return build_captioned_figure(name, figure, listed, columns, *clauses)


def build_td7_figure(name: str, groups: list[RunGroup], study: Study) -> CaptionedFigure:
    groups = title_by_algorithm(groups)
    figure, (axes,) = create_subplots(1)
    draw_curves(axes, study.add_published_groups(groups), EVAL_RETURN_TAG)
    summary = f"{', '.join(group.label for group in groups)} on {groups[0].env}, evaluated without exploration noise"
    differences = [
        describe_difference([baseline, group], EVAL_RETURN_TAG)
        for group in groups
        for baseline in groups
        if group.algorithm == "TD7" and baseline.algorithm in ("TD3", "SAC")
    ]
    columns = build_score_columns(groups, EVAL_RETURN_TAG) | build_score_columns(groups, Q_BIAS_TAG)
    return build_captioned_figure(name, figure, groups, columns, summary, *differences)


def format_test_return_cell(group: RunGroup) -> list[str]:
    return format_score_cell([float(np.mean(returns)) for run in group.runs if (returns := read_test_returns(run))])


def build_compare_figure(name: str, groups: list[RunGroup], study: Study) -> CaptionedFigure:
    groups = title_by_algorithm(groups)
    env = groups[0].env
    columns = build_solve_columns(env) | {"Mean greedy return on unseen seeds": format_test_return_cell}
    summary = f"DQN and Double DQN on {env}"
    windows = "the training histograms use each run's first and last 500 episodes, or a quarter if it has under 2,000"
    return build_captioned_figure(name, build_comparison_figure(groups), groups, columns, summary, windows)


FIGURE_BUILDERS: dict[str, Callable[[str, list[RunGroup], Study], CaptionedFigure]] = {
    "q1": build_q1_figure,
    "q2": build_q2_figure,
    "q3": build_q3_figure,
    "q4": partial(build_tuning_figure, Q4_FLAGS),
    "q5": build_q5_figure,
    "q6": partial(build_tuning_figure, Q6_FLAGS),
    "q7": build_q7_figure,
    "compare": build_compare_figure,
    "td7": build_td7_figure,
}


def build_figures(question: str, study: Study) -> Iterator[CaptionedFigure]:
    """A figure per environment."""
    envs = list(dict.fromkeys(group.env for group in study[question]))
    for env in envs:
        name = question if len(envs) == 1 and question != "compare" else re.sub(r"[^\w-]", "-", f"{question}_{env}")
        yield FIGURE_BUILDERS[question](name, [group for group in study[question] if group.env == env], study)
