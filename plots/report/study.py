"""Select the run groups that answer each question of the study."""

from ..groups import RunGroup, exclude_smoke_runs, filter_finished_runs
from ..labels import disambiguate_labels
from ..output import warn
from ..published import add_published_groups

QUESTION_TITLES = {
    "q1": "Q1. DQN on Ms. Pac-Man",
    "q2": "Q2. Double DQN",
    "q3": "Q3. A hyperparameter of DQN",
    "q4": "Q4. Tuning DDPG",
    "q5": "Q5. DDPG on a harder task",
    "q6": "Q6. Tuning TD3",
    "q7": "Q7. TD3 on a harder task",
    "compare": "DQN against Double DQN",
    "td7": "TD7 against TD3, SAC and DDPG",
}


def get_question(group: RunGroup) -> str:
    """The question that a native group's name starts with, or an empty string."""
    config = group.runs[0].config
    question = group.name.partition("_")[0]
    if not config or question not in QUESTION_TITLES:
        return ""
    # A run is named after its script by default, and TD7's script starts with the name of a sweep.
    if question == "td7" and group.name.startswith(config["script"].removesuffix(".py")):
        return ""
    return question


def get_precedence(group: RunGroup) -> tuple[int, bool, int]:
    """Of groups that share a name: the longest, then one whose code never changed, then the newest."""
    first_run = group.runs[0]
    start_time = max(run.start_time for run in group.runs)
    return first_run.flags["total_timesteps"], len(first_run.code_versions) == 1, start_time


class Study:
    """The finished groups, by question."""

    def __init__(self, groups: list[RunGroup], include_published: bool) -> None:
        self.include_published = include_published
        groups = [group for group in filter_finished_runs(groups) if get_question(group)]
        selected: dict[tuple[str, str], RunGroup] = {}
        for group in sorted(disambiguate_labels(exclude_smoke_runs(groups)), key=get_precedence):
            if previous := selected.get((group.env, group.name)):
                warn(f"The report excludes {previous.label}, in favour of {group.label}.")
            selected[group.env, group.name] = group
        self.groups = disambiguate_labels([selected[key] for key in sorted(selected)])

    def __getitem__(self, question: str) -> list[RunGroup]:
        return [group for group in self.groups if get_question(group) == question]

    def add_published_groups(self, groups: list[RunGroup]) -> list[RunGroup]:
        return add_published_groups(groups) if self.include_published else groups
