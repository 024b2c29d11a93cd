"""The demo records the best model, and reports whether it solves the task."""

from pathlib import Path

import pytest
from helpers import read_json

import demo


@pytest.fixture(autouse=True)
def shorten_demo(monkeypatch):
    monkeypatch.setattr(demo, "TOTAL_TIMESTEPS", 100)  # before the first update, so nothing compiles


def test_demo_records_the_best_model(monkeypatch, capsys):
    monkeypatch.setattr(demo, "SOLVED_RETURN", -10_000)
    demo.main()
    (directory,) = Path("runs").iterdir()
    assert read_json(directory, "evaluation-*.json")["model"] == "best_model.pt"
    assert len(list(directory.glob("videos/*.mp4"))) == 1 and "Solved" in capsys.readouterr().out


def test_demo_fails_for_an_untrained_agent():
    with pytest.raises(SystemExit, match="below 200"):
        demo.main()
