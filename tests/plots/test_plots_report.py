"""The report: its figures, captions and tables, and the user's discussion."""

import json
import re
from pathlib import Path

import pypdf
import pytest
from support.fake_runs import (
    SPECIAL_TEXT,
    load_groups,
    make_code_versions,
    write_file,
    write_run,
)

from plots import project
from plots.__main__ import main
from plots.report.discussion import PLAIN_TEXT_INSTRUCTIONS, read_discussion
from plots.report.questions import build_figures
from plots.report.study import QUESTION_TITLES, Study


def read_pdf_lines():
    return [line for page in pypdf.PdfReader("report/report.pdf").pages for line in page.extract_text().splitlines()]


def read_pdf_text():
    return " ".join(" ".join(read_pdf_lines()).split())


def parse_discussion(text):
    Path("discussion.md").write_text(text)
    return {key: " ".join(body.split()) for key, body in read_discussion(Path("discussion.md")).items()}


def load_study():
    return Study(load_groups("runs"), include_published=False)


@pytest.fixture(scope="module")
def published_figures():
    study = Study(load_groups(*project.PUBLISHED_DIRECTORY.glob("*__q[2-7]_*")), include_published=False)
    return {captioned.name: captioned for question in QUESTION_TITLES for captioned in build_figures(question, study)}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_report_migrates_plain_text_discussion(encoding, newline, capsys):
    write_run(f"q1_{SPECIAL_TEXT}", 1, [7, 7], changed={"gamma": 0.5})
    Path("report").mkdir()
    discussion = Path("report/discussion.txt")
    text = f"{PLAIN_TEXT_INSTRUCTIONS}\n\n[Q1] \nCafé #panic() {SPECIAL_TEXT}\n- one\n- two\n[q2]\n[q3]\nNot run."
    discussion.write_text(text, encoding=encoding, newline=newline)
    written = discussion.read_bytes()
    main(["report", "runs", "--title", "Homework #2", "--author", "Zoë $x$"])
    assert discussion.read_bytes() == written and Path("report/q1.png").exists()
    for expected in (
        "Homework #2 Zoë $x$",
        f"Café #panic() {SPECIAL_TEXT}",
        f"q1_{SPECIAL_TEXT} 7",
        "--gamma 0.5",
        "DQN Not run.",
    ):
        assert expected in read_pdf_text()
    assert {"• one", "• two"} <= {" ".join(line.split()) for line in read_pdf_lines()}
    assert not re.search("Write plain text|Missing|Q2|against Double DQN", read_pdf_text())
    about = pypdf.PdfReader("report/report.pdf").metadata
    assert (about.title, about.author) == ("Homework #2", "Zoë $x$") and "No font" not in capsys.readouterr().err


def test_report_keeps_flag_on_one_line():
    flags = {f"{'a' * length}_long_flag_of_many_parts": 0.5 for length in range(1, 25)}
    write_run("q1", 1, [7, 7], changed=flags)
    main(["report", "runs"])
    for flag in flags:
        assert any(f"--{flag.replace('_', '-')} 0.5" in " ".join(line.split()) for line in read_pdf_lines())


def test_report_splits_long_table():
    for index in range(6):
        write_run(f"q1_{index}x", 1, [7, 7], changed={f"flag_{index}_{number}": 1 for number in range(60)})
    main(["report", "runs"])
    first, second = (page.extract_text() for page in pypdf.PdfReader("report/report.pdf").pages)
    assert "DQN on LunarLander-v3" in first and "--flag-0-0 1" in first and "--flag-5-59 1" in second


def test_report_warns_of_missing_glyph(capsys):
    write_run("q1", 1, [7, 7])
    main(["report", "runs", "--author", "γ é \U00030000"])
    assert "No font has a glyph for \U00030000 (U+30000), so report" in capsys.readouterr().err


def test_report_rejects_runs_outside_study():
    write_run("local", 1, [7])
    with pytest.raises(SystemExit, match="`curves` draws any other run"):
        main(["report", "runs"])
    assert not Path("report").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[q2]\nAs in\n[q1] above.\n", {"q2": "As in [q1] above."}),
        ("[q1]\n\n[q2]\nAs in\n[q1]\n", {"q2": "As in [q1]"}),
        ("[q1]\n\n[q2]\n\n[q1] showed it.\n", {"q2": "[q1] showed it."}),
        ("Hello\n[q1]\nOne\n[q2]\nTwo\n", {"": "Hello", "q1": "One", "q2": "Two"}),
        ("[q1]\n```\n[q2]\n```\n", {"q1": "``` [q2] ```"}),
        ("[q1] One\n\n[q2] Two\n", {"q1": "One", "q2": "Two"}),
    ],
)
def test_read_discussion_splits_only_at_markers(text, expected):
    assert parse_discussion(text) == expected


def test_captions_are_short_and_separate_flags_from_scores(published_figures):
    assert list(published_figures) == ["q2", "q3", "q4", "q5", "q6", "q7"]
    for captioned in published_figures.values():
        assert 2 <= len(captioned.caption.split(". ")) <= 3
        assert not re.search(r"--[a-z-]+ [\d.]+ -?\d", captioned.caption)
        assert "cannot tell" not in captioned.caption


@pytest.mark.parametrize("name", ["q4", "q6", "q7"])
def test_subplots_have_distinct_titles_and_legible_text(published_figures, name):
    figure = published_figures[name].figure
    assert len({axes.get_title() for axes in figure.axes}) == len(figure.axes) > 1
    shrinking = 17 / 2.54 / figure.get_figwidth()  # to fit a line of 17 cm
    assert min(text.get_fontsize() for axes in figure.axes for text in axes.get_legend().texts) * shrinking > 6


def test_td7_figure_compares_with_td3_and_sac():
    flags = {"exploration_noise": 0.1}
    for name, score, more in ("ddpg", 5, {}), ("td3", 1, {"policy_noise": 0.2}), ("td7", 9, {"embeddings": True}):
        flags |= more
        for seed in 1, 2:
            write_run(f"td7_{name}", seed, [0, score + seed], env="HalfCheetah-v5", changed=flags)
    write_run("td7_sac", 1, [0, 4.5], env="HalfCheetah-v5", algorithm="SAC")
    (captioned,) = build_figures("td7", load_study())
    assert [cell[0] for cell in captioned.table["Configuration"]] == ["DDPG", "SAC", "TD3", "TD7"]
    assert "TD7 minus SAC is 6," in captioned.caption
    assert "TD7 minus TD3 is 8 " in captioned.caption


@pytest.mark.parametrize("name", ["td7_continuous", "td7_continuous_gamma0.9"])
def test_study_excludes_default_td7_name(name):
    config = write_run(name, 1, [1, 2]) / "config.json"
    assert load_study()["td7"]
    config.write_text(config.read_text().replace('"s.py"', '"td7_continuous.py"'))
    assert not load_study().groups


def test_q5_and_q7_labels_show_training_flags(published_figures):
    legends = [[x.get_text() for x in published_figures[q].figure.axes[0].get_legend().texts] for q in ("q5", "q7")]
    assert legends == [["DDPG (n=3)"], ["DDPG (n=3)", "TD3 --policy-frequency 1 (n=3)"]]


@pytest.mark.parametrize(("tuning", "question"), [("q4", "q5"), ("q6", "q7")])
@pytest.mark.parametrize(
    ("delay", "clause"),
    [
        (1, "_high (--policy-frequency 1), the best there"),
        (4, "_low (--policy-frequency 4), not the best there"),
        (8, "uses --policy-frequency 8, which no Q"),
    ],
)
def test_caption_names_tuning_source(tuning, question, delay, clause):
    write_run(f"{tuning}_high", 1, [900, 900], changed={"policy_frequency": 1})
    write_run(f"{tuning}_low", 1, [10, 10], changed={"policy_frequency": 4})
    write_run(f"{question}_tuned", 1, [50, 50], changed={"policy_frequency": delay}, env="HalfCheetah-v5")
    (captioned,) = build_figures(question, load_study())
    assert clause in captioned.caption and tuning.upper() in captioned.caption


def test_report_table_lists_flags_and_seeds():
    for seed in 1, 2, 3:
        write_run("q3_hparam1", seed, [seed] * 100, changed={"gamma": 0.9, "tau": 0.5})
        write_run("q3_hparam2", seed, [200 * seed] * 100, changed={"tau": 0.5})
    (captioned,) = build_figures("q3", load_study())
    assert captioned.table == {
        "Configuration": [["--gamma 0.9"], ["--gamma 0.99"]],
        "Training return at step 1,000": [["2 (-0.484 to 4.48)", "1, 2, 3"], ["400 (-96.8 to 897)", "200, 400, 600"]],
        "Steps to reach 200": [["0 of 3 seeds", "never; never; never"], ["3 of 3 seeds", "1,000; 1,000; 1,000"]],
    }
    assert "--gamma 0.99 has the highest mean; the means span 398" in captioned.caption
    assert "has --tau 0.5" in captioned.flags_note


@pytest.mark.parametrize(
    ("scores", "change", "finding"),
    [
        ([10, 11, 12], "-40 (-42.3 to -37.7)", "TD3 is significantly worse without twin."),
        ([90, 91, 92], "40 (37.7 to 42.3)", "TD3 is significantly better without twin."),
        ([49, 50, 51], "-1 (-3.27 to 1.27)", "no ablation has a statistically significant effect."),
        ([44], "-7", "the mean is lowest without twin, with too few seeds"),
        ([54], "3", "no ablation lowers the mean, with too few seeds"),
    ],
)
def test_q7_caption_follows_intervals(scores, change, finding):
    runs = {"q5_ddpg": [80], "q7_td3_best": [100], "q7_td3_whole": [50, 51, 52], "q7_td3_no_twin": scores}
    for name, seeds in runs.items():
        for seed, score in enumerate(seeds):
            write_run(name, seed, [score, score], env="HalfCheetah-v5")
    (captioned,) = build_figures("q7", load_study())
    assert "q7_td3_best minus q5_ddpg is 20," in captioned.caption and finding in captioned.caption
    assert captioned.table["Change from full TD3 at step 20"][-1] == [change]


def test_study_prefers_unedited_full_run():
    write_run("q5_real", 1, [1, 2], code=make_code_versions(aaa=0))
    write_run("q5_real", 2, [1, 2], code=make_code_versions(aaa=0, bbb=10), start_time=2)
    write_run("q5_smoke", 1, [1, 2], changed={"total_timesteps": 1000, "learning_starts": 900})
    assert [group.label for group in load_study()["q5"]] == ["q5_real"]


@pytest.mark.parametrize(("others", "count"), [([], 1), (["q7_td3_no_twin"], 1), (["q7_td3_no_twin", "q5_ddpg"], 2)])
def test_q7_omits_subplot_of_control_alone(others, count):
    for name in ["q7_td3_whole", *others]:
        write_run(name, 1, [50, 50], env="HalfCheetah-v5")
    (captioned,) = build_figures("q7", load_study())
    assert len(captioned.figure.axes) == count


def test_report_typesets_markdown_and_user_caption(capsys):
    write_run("q3_hparam1", 1, [7, 7], changed={"gamma": 0.5})
    write_file(
        "report/discussion.md",
        "[q3]\n## Findings\n**Bold** costs $5 and $10; #panic() $\\gamma^n$\n\n$$\n\\frac{1}{2}\n$$\n\n"
        "| a | b |\n|---|---|\n| 1 | 2 |\n\n3. third\n\n![Again](q3.png)\n\n"
        "[Q3 caption]\nMy *reasoning*.\n\n[q9 caption]\nUnused\n",
    )
    main(["report", "runs"])
    text = read_pdf_text()
    for expected in "Findings Bold costs $5 and $10; #panic()", "a b 1 2", "3. third", "Figure 2: Again":
        assert expected in text
    assert "Figure 1: My reasoning. Every run has --gamma 0.5." in text
    assert not re.search(r"sensitivity|frac|gamma\^", text)
    assert "[q9 caption] in report/discussion.md names no figure" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "message"), [(r"$\nosuch$", "equation .nosuch"), ("![](no.png)", "image no.png")])
def test_invalid_discussion_error_names_cause(text, message):
    write_run("q1", 1, [7, 7])
    write_file("report/discussion.md", f"[q1]\n{text}\n")
    with pytest.raises(SystemExit, match=message):
        main(["report", "runs"])


@pytest.mark.parametrize(
    ("question", "scores", "expected"),
    [
        ("q3", [5, 5, 5], "all configurations tie"),
        ("q3", [5, 5, 1], "--gamma 0 and --gamma 1 tie for the highest mean"),
        ("q4", [5, 5, 1], "a tie for best between q4_a and q4_b:"),
        ("q2", [5, 5], " tie."),
    ],
)
def test_caption_reports_tie(question, scores, expected):
    for index, score in enumerate(scores):
        write_run(f"{question}_{'abc'[index]}", 1, [score, score], changed={"gamma": index})
    (captioned,) = build_figures(question, load_study())
    assert expected in captioned.caption


def test_q7_score_columns_have_one_length_each():
    write_run("q7_td3_best", 1, [1, 2, 3])
    write_run("q7_td3_whole", 1, [9])
    (captioned,) = build_figures("q7", load_study())
    assert captioned.table["Evaluation return at step 10"] == [["1"], ["9"]]
    assert captioned.table["Evaluation return at step 30"] == [["3"], ["-"]]


@pytest.mark.parametrize(
    ("rate", "expected"), [(1e-4, "q4_critic (--critic-learning-rate 0.0001), the best"), (None, "not the best")]
)
def test_q4_varies_critic_rate_and_q5_names_its_source(rate, expected):
    write_run("q4_default", 1, [1, 1], changed={"critic_learning_rate": None})
    write_run("q4_critic", 1, [2, 2], changed={"critic_learning_rate": 1e-4})
    write_run("q5_hard", 1, [1, 1], env="HalfCheetah-v5", changed={"critic_learning_rate": rate})
    study = load_study()
    assert [axes.get_title() for axes in next(build_figures("q4", study)).figure.axes] == ["Critic learning rate"]
    assert expected in next(build_figures("q5", study)).caption


@pytest.mark.parametrize("changes", [{"steps": 10}, {"model": "best_model.pt"}, {"is_training_env": False}])
def test_compare_ignores_evaluation_of_other_model_or_environment(changes):
    directory = write_run("compare_dqn", 1, [1, 2])
    (directory / "evaluation-a.json").write_text(json.dumps({"steps": 20, "returns": [11.7] * 9} | changes))
    (directory / "evaluation-b.json").write_text(json.dumps({"steps": 20, "returns": [110]}))
    (captioned,) = build_figures("compare", load_study())
    assert captioned.table["Mean greedy return on unseen seeds"] == [["110"]]


def test_smoke_runs_are_excluded_only_by_other_runs_of_the_study():
    write_run("q2_dqn", 1, [1], changed={"learning_starts": 4900})
    write_run("demo", 1, [1])
    assert [group.name for group in load_study().groups] == ["q2_dqn"]
    write_run("q1", 1, [1])
    assert [group.name for group in load_study().groups] == ["q1"]
