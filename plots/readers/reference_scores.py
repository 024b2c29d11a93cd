"""Read --reference-scores: for each environment, the scores that normalize to 0 and 1."""

from pathlib import Path

from .csv_table import CsvTable

COLUMNS = {"env_id", "low", "high"}


def read_reference_scores(path: Path) -> dict[str, tuple[float, float]]:
    table = CsvTable(path, COLUMNS.issubset, "no line names the columns env_id, low and high")
    envs = table.cells["env_id"]
    low = table.parse_required_numbers("low")
    high = table.parse_required_numbers("high")
    table.check_cells(envs.duplicated(), "env_id", "an environment that no earlier line names")
    table.check_cells(high <= low, "high", "greater than low")
    return {env: (low[line], high[line]) for line, env in envs.items()}
