"""The main workflow, end to end: the local server, a browser, and two rounds."""

from curator.annotation.tasks import get_upload_stem
from kit.browser import close_guide, label_in_browser, sign_up
from kit.studio import set_annotators


def test_two_rounds_with_a_restart_between_them(studio, page, truth, cli):
    workspace = set_annotators(studio.host, "listener")
    first_round = cli(workspace, "select", "--budget", 12, "--json").json
    assert len(studio.list_round_tasks(workspace)) == 12

    sign_up(page, cli(workspace, "studio", "invite").out.strip(), "listener@example.org")
    page.goto(first_round["delivery"]["url"].partition("?")[0])
    page.get_by_role("button", name="Label All Tasks").click()
    close_guide(page)
    assert page.locator("input[type=radio]:checked").count() == 0
    first_trial = workspace.queue()[0].trial
    label_in_browser(page, truth[first_trial])

    studio.answer_all_tasks(workspace, truth)
    retrained = cli(workspace, "retrain", "--adopt", "--json").json
    assert (retrained["labels"], retrained["adopted"]) == (12, True)
    assert {statistics.annotator: statistics.votes for statistics in workspace.status().annotators} == {
        "listener@example.org": 12
    }
    assert all(entry.label == truth[entry.trial] for entry in workspace.queue())

    assert cli(workspace, "studio", "down", "--json").json == {"stopped": True}
    second_round = cli(workspace, "select", "--budget", 4, "--json")
    assert second_round.json["model"] == retrained["model"] and "stays queued" in second_round.err
    assert cli(workspace, "studio", "up", "--json").json["url"] == studio.url
    assert cli(workspace, "studio", "push", "--json").json[0]["pushed"] == 4
    studio.answer_all_tasks(workspace, truth)
    assert cli(workspace, "retrain", "--json").json["labels"] == 16

    media_directory = workspace.root / "studio" / "data" / "media"
    stem = get_upload_stem(studio.list_round_tasks(workspace, 1)[0][1]["data"]["audio"])
    assert len(list(media_directory.rglob(f"*{stem}*"))) == 3
    assert retrained["model"] in cli(workspace, "forget", first_trial, "--yes", "--json").json["models"]
    assert (list(media_directory.rglob(f"*{stem}*")), len(studio.list_round_tasks(workspace, 1))) == ([], 11)
