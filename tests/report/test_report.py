"""The report, in Chromium and Firefox, and the `status` that it must agree with."""

import shutil

import numpy as np
import pytest

from curator import Workspace
from curator.manifests.tables import write_table
from kit.sounds import load_speech, make_call, make_noise, make_stereo_call, submit_labels, write_audio
from kit.webdrivers import start_browsers

MARKUP = "</script><img src=x onerror=alert(1)>"
JAPANESE = "評価用"
TILT_THRESHOLD = 0.7
POOL = [f"p{index}" for index in range(100)]
TRUTH = {trial: "bonafide" if index % 2 else "spoof" for index, trial in enumerate(POOL)}
REVERSED = {trial: "spoof" if label == "bonafide" else "bonafide" for trial, label in TRUTH.items()}


@pytest.fixture(scope="module")
def open_pages():
    """A function that yields the HTML file at a path as a `Page` in each browser."""
    with start_browsers() as pages:

        def iter_pages(path):
            for page in pages:
                page.set_viewport_width(1400)
                page.driver.get(path.as_uri())
                yield page

        yield iter_pages


@pytest.fixture(scope="module")
def table_template(tmp_path_factory):
    """A pool with no dev set. Its model is a table of poor scores and of features that separate the classes."""
    workspace = Workspace.init(tmp_path_factory.mktemp("table"), "probe-offline", probe={"augment": False})
    for seed, trial in enumerate(POOL):
        write_audio(workspace.root / "audio" / f"{trial}.wav", make_noise(0.3, seed, 0.1))
    workspace.add(workspace.root / "audio")
    rng, signs = np.random.default_rng(0), np.array([1 if TRUTH[trial] == "bonafide" else -1 for trial in POOL])
    scores = 0.4 * signs + rng.standard_normal(len(POOL))
    features = rng.standard_normal((len(POOL), 4)) + signs[:, None]
    np.savez(workspace.root / "cm.npz", trial=POOL, scores=scores, embeddings=features)
    workspace.import_model(workspace.root / "cm.npz")
    return workspace


@pytest.fixture
def table_workspace(table_template, tmp_path):
    return Workspace(shutil.copytree(table_template.root, tmp_path / "table"))


def import_tilt(workspace):
    """`kit.toys:Tilt` classifies noisy audio as spoofed. Its threshold lies between noisy and clean speech."""
    workspace.import_model("kit.toys:Tilt", gives="logits", bonafide_is=1, name="tilt", threshold=TILT_THRESHOLD)


def add_toy_set(workspace, role, name, rows, first_index=0):
    """Each of `rows` is a label, an attack, and whether the clip is noisy."""
    table = []
    for index, (label, attack, is_noisy) in enumerate(rows, first_index):
        wave = load_speech(index)[:12_800] + make_noise(0.8, index, 0.2) * is_noisy
        path = write_audio(workspace.root / name / f"{name}{index}.wav", wave)
        table.append((path, label, attack, MARKUP if index % 3 else "plain"))
    write_table(workspace.root / f"{name}.csv", ("path", "label", "attack", "line"), table)
    workspace.add(workspace.root / f"{name}.csv", role, name=name)


def format_percent(fraction, decimals=1):
    return f"{100 * fraction:.{decimals}f} %"


def test_rounds_changes_map_and_print(workspace, truth, open_pages, tmp_path):
    workspace = workspace.using(explain={"steps": 2})
    workspace.select(60, heatmaps=False, seed=7, where="seconds > 1")
    for name in (MARKUP, "second"):
        submit_labels(workspace, truth, annotator=name)
    workspace.select(5, heatmaps=False)
    workspace.close_round()
    workspace.select(2)
    model = workspace.retrain(adopt=True).model
    path = shutil.copy(workspace.report(), tmp_path / "moved.html")
    (tmp_path / "other.html").write_text("Another page")
    status, evaluation, diff = workspace.status(), workspace.evaluate(), workspace.diff_models("first", model)
    assert (status.evaluation.set, status.evaluation.eer) == (evaluation.set, evaluation.eer)
    first_score = workspace.score("pool").table.set_index("filename")["cm-score"][workspace.queue()[0].trial]

    for page in open_pages(path):
        assert format_percent(evaluation.eer) in page.get_text("#progress .headline")
        assert page.get_text("#gain .headline").lower() == status.gain.answer
        assert status.next.replace("`", "") in page.get_text("#next")
        assert not page.find_all("#prevalence")
        for title in ("EER by attack", "EER by channel", "DET curves", "Score against confidence", "Map of the"):
            assert title in page.get_text("h3")
        assert [row[2:8] for row in page.read_table("#rounds")[:2]] == [["60", "60", *"0000"], ["5", *"0000", "5"]]
        assert page.read_table("#chosen")[0][1:5] == ["first", status.rounds[0].strategy, "7", "--where 'seconds > 1'"]
        assert MARKUP in page.get_text("#annotators") and "agree 100" in page.get_text("#annotators")

        expected_totals = [[f"{g.set}, trials", str(g.fixed), str(g.broken)] for g in diff.groups if not g.column]
        assert [[row[0], *row[2:4]] for row in page.read_table("#changes") if ", " in row[0]] == expected_totals
        assert set(page.list_visible_texts("#changed-clips b")) <= {change.trial for change in diff.changes}
        assert page.list_visible_texts("#changed-clips figcaption") == ["Heatmap of 'first'", f"Heatmap of '{model}'"]
        assert len(page.find_all("#changed-clips audio")) == len(page.find_all("#changed-clips .clip"))

        assert f"score {first_score:+.2f} from '{model}'" in page.list_visible_texts("#trials summary")[0]
        assert page.wait_until("document.querySelector('#trials audio').duration") == pytest.approx(1.8, abs=0.2)
        page.select_option("#colour-by", "label")
        assert len(page.find_all("#embeddings circle[fill='#d55e00']")) == status.labels["spoof"]
        dot = page.find_all("#embeddings circle")[-1]
        dot.click()
        assert page.get_text("#playing b") == dot.get_attribute("textContent")
        assert page.wait_until("document.querySelector('#playing audio').duration") == pytest.approx(1.8, abs=0.2)

        page.driver.get((tmp_path / "other.html").as_uri())
        page.driver.back()
        page.wait_until("document.querySelector('#map-legend li') && document.readyState == 'complete'")
        is_coloured_by_score = "threshold" in page.get_text("#map-legend")
        assert page.evaluate("document.querySelector('#colour-by').value == 'score'") == is_coloured_by_score

        page.wait_until("[...document.images].every(image => image.naturalWidth)")
        assert not page.find_all("[src]:not([src^='data:']), [href]:not([href^='#'])")
        for width in (1400, 360):
            page.set_viewport_width(width)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("document.querySelector('#trials .heatmap').width") > 800


def test_each_group_leads_to_its_misjudged_clips(empty_workspace, open_pages):
    rows = [("bonafide", "-", False)] * 12 + [("spoof", "large", True)] * 10 + [("spoof", "large", False)]
    add_toy_set(empty_workspace, "test", "test", rows + [("spoof", "small", False)] * 3)
    import_tilt(empty_workspace)
    evaluation = empty_workspace.evaluate(by=["attack"])
    scores = empty_workspace.score("test").table.set_index("filename")["cm-score"]
    small = evaluation.breakdown["attack"]["small"]
    interval = " to ".join(f"{100 * bound:.1f}" for bound in small.eer_interval)

    for page in open_pages(empty_workspace.report()):
        assert page.get_text("#failures .headline") == f"attack small: {format_percent(small.eer)} EER"
        assert f"({interval}; 3 trials)" in page.get_text("#failures")
        assert page.read_table(".breakdowns")[0] == ["small", "3", format_percent(small.eer), interval, "3 · listen"]
        assert "4 of 26 trials" in page.get_text("#mistakes-0 h3")
        assert "recording" not in page.get_text(".breakdowns h3")

        pdf_path = empty_workspace.root / f"{page.browser_name}.pdf"
        pdf_path.write_bytes(page.print_to_pdf())
        assert pdf_path.read_bytes().count(b"/Subtype /Image") == len(page.find_all(".heatmap")) == 4
        assert len(page.find_all(".clip[open]")) == 1

        page.click("a[data-caption^='attack large']")
        margin = scores["test22"] - TILT_THRESHOLD
        assert page.list_visible_texts("#mistakes-0 summary") == [f"test22spoofaccepted, margin {margin:+.2f}"]
        assert page.list_visible_texts("#mistakes-0 figcaption") == ["Heatmap of 'tilt'"]
        assert page.wait_until("document.querySelector('.clip:not(.filtered) audio').duration") > 0.7
        page.click("#mistakes-0 .filter a")
        assert sorted(page.list_visible_texts("#mistakes-0 summary b")) == [f"test{index}" for index in range(22, 26)]


def test_small_sets_give_no_verdict_and_missing_audio_gives_a_warning(empty_workspace, open_pages, cli):
    clean, noisy = ([("bonafide", "-", flag), ("spoof", "-", not flag)] * 5 for flag in (False, True))
    add_toy_set(empty_workspace, "test", JAPANESE, [("spoof", f"A{index}", True) for index in range(3)] + clean[::2])
    add_toy_set(empty_workspace, "test", "reversed", noisy[:4], 10)
    import_tilt(empty_workspace)
    add_toy_set(empty_workspace, "dev", "gone", clean, 20)
    add_toy_set(empty_workspace, "pool", "pool", [("", "-", False)] * 12, 30)
    empty_workspace.score()
    for name in ("gone", "pool"):
        shutil.rmtree(empty_workspace.root / name)
    result = cli(empty_workspace, "report")
    assert "curator relink" in result.err
    evaluations = [empty_workspace.evaluate(), empty_workspace.evaluate(JAPANESE), empty_workspace.evaluate("reversed")]
    assert [evaluation.eer for evaluation in evaluations[1:]] == [0.0, 1.0]
    assert "too few to tell" in cli(empty_workspace, "status").out

    for page in open_pages(empty_workspace.root / "reports" / "report.html"):
        assert page.list_visible_texts("#progress .headline, #failures .headline") == ["Too few trials to tell"] * 2
        assert [row[:2] for row in page.read_table("#results")] == [
            [evaluation.set, format_percent(evaluation.eer, 2)] for evaluation in evaluations
        ]
        assert "gone could not be evaluated" in page.get_text("#results")
        assert "too few trials for a breakdown by attack" in page.get_text("#mistakes-0")
        assert "A0" not in [row[0] for row in page.read_table(".breakdowns")]
        assert "The audio of 22 trials is missing" in page.get_text(".card.warning")
        page.select_option("#colour-by", "line")
        assert f"{MARKUP} (8)" in page.get_text("#map-legend")


def test_a_pool_of_calls_opens_with_prevalence_review_list_and_rejection_rate(empty_workspace, open_pages):
    workspace, spoofed = empty_workspace, ["call0", "call1", "call2"]
    for index in range(8):
        agent, caller = make_call([index]), make_call([10 + index])
        caller[:28_800] += make_noise(1.8, index, 0.2) * (f"call{index}" in spoofed)
        write_audio(workspace.root / "calls" / f"call{index}.wav", make_stereo_call([agent, caller]))
    workspace.add(workspace.root / "calls")
    import_tilt(workspace)
    submit_labels(workspace, {"call0": "spoof"}, ["call0"], trusted=True)
    workspace.label(where="audio_channel = 0", label="bonafide", trusted=True)
    prevalence, evaluation = workspace.prevalence(by_recording=True), workspace.evaluate(by_recording=True)
    ranked = workspace.score("pool", by_recording=True).table.sort_values("cm-score")["filename"].tolist()
    assert sorted(ranked[:3]) == spoofed and (prevalence.low, evaluation.bonafide) == (1 / 8, 7)

    for page in open_pages(workspace.report()):
        ranked_unresolved = [name for name in ranked if name != "call0"]
        rejected = format_percent(evaluation.at_model_threshold.real_rejected)
        assert page.list_visible_texts(".headline")[:3] == ["At least 1 of 8", ranked_unresolved[0], rejected]
        assert "flags 3 calls of the pool's 8" in page.get_text("#rejection")
        assert page.list_visible_texts("#review summary b") == ranked_unresolved
        assert page.list_visible_texts("#review .tag") == ["flagged"] * 2 + ["accepted"] * 5
        assert "of channel 1" in page.get_text("#review .clip[open]")
        assert page.wait_until("document.querySelector('#review audio').duration") > 1


def test_pool_labels_measure_the_gain_without_dev_and_an_unused_better_model_is_named(table_workspace, open_pages):
    table_workspace.select(80, heatmaps=False)
    submit_labels(table_workspace, TRUTH)
    model = table_workspace.retrain().model
    for page in open_pages(table_workspace.report()):
        assert page.get_text("#progress .headline").startswith("Yes")
        assert page.get_text("#progress .headline").endswith(format_percent(table_workspace.status().evaluation.eer))
        assert page.get_text("#gain .headline") == "Worth another round"
        assert f"'{model}' was adopted" in page.get_text("#rounds") and not page.find_all(".card.warning")

    table_workspace.use_model("cm")
    for page in open_pages(table_workspace.report()):
        assert f"curator model use {model}" in page.get_text(".card.warning")
        assert f"'{model}' was adopted; it is not in use" in page.get_text("#rounds")


def test_a_forced_adoption_and_the_withdrawal_of_its_labels(table_workspace, open_pages, cli):
    table_workspace.select(80, heatmaps=False)
    submit_labels(table_workspace, REVERSED)
    model = table_workspace.retrain(adopt=True).model
    assert table_workspace.status().gain.answer == "labels are not helping"
    for page in open_pages(table_workspace.report()):
        assert f"'{model}' failed validation, and was activated regardless" in page.get_text("#rounds")
        assert "is active although it failed validation" in page.get_text(".card.warning")

    table_workspace.label(table_workspace.root / "answers.csv", undo=True)
    table_workspace.cancel_round()
    warning = f"The active model '{model}' was trained on 80 withdrawn labels. `curator model use cm` returns"
    assert warning in cli(table_workspace, "status").out
    for page in open_pages(table_workspace.report()):
        assert warning.replace("`", "") in page.get_text("#next")
        assert page.get_text("#gain .headline") == "Cannot tell yet"
        assert "80 of its labels were withdrawn" in page.get_text("#rounds")
        assert "contradict" not in page.get_text("main") and "--undo" not in page.get_text("main")

    table_workspace.use_model("cm")
    status = table_workspace.status()
    assert status.warnings == [] and status.next.startswith("Open a round")


def test_reliability_needs_evidence_and_has_an_interval(table_workspace, open_pages, cli):
    submit_labels(table_workspace, TRUTH, POOL[:23], annotator="expert")
    submit_labels(table_workspace, REVERSED, POOL[20:40], annotator="flipper")
    submit_labels(table_workspace, TRUTH, POOL[60:90], annotator="checked")
    submit_labels(table_workspace, TRUTH, POOL[60:90], annotator="records", trusted=True)
    checked = table_workspace.status().annotators[0]
    interval = " to ".join(f"{100 * bound:.1f}" for bound in checked.reliability_interval)
    printed = cli(table_workspace, "status").out
    assert printed.count("not measured") == 2 and interval in printed
    for page in open_pages(table_workspace.report()):
        cells = {row[0]: row[2:4] for row in page.read_table("#annotators")}
        assert [cells[name][0] for name in ("expert", "flipper", "records")] == ["not measured"] * 2 + ["trusted"]
        assert cells["checked"] == [format_percent(checked.reliability, 0), interval]


def test_status_asks_for_case_outcomes_where_most_spoof_answers_are_wrong(table_workspace):
    answers = {trial: "bonafide" if index % 5 < 3 else "spoof" for index, trial in enumerate(POOL)}
    submit_labels(table_workspace, answers, POOL, annotator="listener")
    submit_labels(table_workspace, dict.fromkeys(POOL, "bonafide"), POOL[:70], annotator="records", trusted=True)
    assert "curator retrain" in table_workspace.status().next
    table_workspace.retrain()
    assert "Import case outcomes" in table_workspace.status().next


def test_the_next_step_without_audio_or_a_model(empty_workspace, table_template, cli):
    assert "curator add DIRECTORY" in empty_workspace.report().read_text()
    assert ".html" in cli(empty_workspace, "report", "-o", empty_workspace.root / "report.pdf").err
    empty_workspace.add(table_template.root / "audio")
    assert "`curator select --budget 100`, which needs no model" in empty_workspace.status().next
    assert "curator select --budget 100" in empty_workspace.report().read_text()
