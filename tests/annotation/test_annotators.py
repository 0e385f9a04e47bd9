"""A team of simulated annotators on a real Label Studio."""

from types import SimpleNamespace

import httpx
import pytest

from curator import CuratorError
from curator.annotation import delivery, push, sync
from curator.annotation.team import read_team_progress
from curator.labels.state import read_label_state
from curator.loops import watch
from kit.studio import build_result, read_votes, set_annotators, update_config

ANNOTATORS = ("first", "second", "third")


def limit_members(studio, proxy, *names):
    """Hide the accounts that other tests have created."""
    for name in names:
        studio.get_user_client(name)
    members = [user for user in studio.admin.get("/api/users/").json() if user["email"].partition("@")[0] in names]
    proxy.inject_fault("GET /api/users/", lambda *_: httpx.Response(200, json=members), 99)


def test_the_local_server_accepts_changes_from_the_author_only(studio_workspace, studio):
    studio_workspace.select(1, heatmaps=False)
    ((_, task),) = studio.list_round_tasks(studio_workspace)
    url, body = (
        f"/api/annotations/{studio.annotate_task(task, build_result('spoof'))}/",
        {"result": build_result("unsure")},
    )
    colleague = studio.get_user_client("second")
    responses = [
        colleague.patch(url, json=body),
        colleague.delete(url),
        colleague.post(f"{url}convert-to-draft"),
        colleague.post(f"/api/tasks/{task['id']}/annotations/", json=body),
        colleague.post(f"/api/tasks/{task['id']}/drafts", json=body),
        studio.admin.patch(url, json=body),
    ]
    assert [response.status_code for response in responses] == [403] * 6
    assert studio.get_user_client("first").patch(url, json=body).is_success and studio.admin.delete(url).is_success


def test_on_any_server_an_edit_by_a_colleague_is_ignored(studio_workspace, studio):
    workspace = set_annotators(studio_workspace, *ANNOTATORS)
    workspace.select(3, votes=3, heatmaps=False)
    assert sorted(task["owner"] for _, task in studio.list_round_tasks(workspace)) == sorted(ANNOTATORS * 3)
    edited, deleted, unpulled = (task for _, task in studio.list_round_tasks(workspace) if task["owner"] == "first")
    edited_id, deleted_id = (studio.annotate_task(task, build_result("spoof")) for task in (edited, deleted))
    workspace.studio_pull()
    unpulled_id, colleague = studio.annotate_task(unpulled, build_result("spoof")), studio.get_user_client("second")
    with studio.disable_permission_check(edited["project"]):
        for annotation_id in (edited_id, unpulled_id):
            body = {"result": build_result("bonafide")}
            colleague.patch(f"/api/annotations/{annotation_id}/", json=body).raise_for_status()
        colleague.delete(f"/api/annotations/{deleted_id}/").raise_for_status()
    workspace.studio_push()
    assert read_votes(workspace) == [{"first": "spoof"}, {"first": "spoof"}, {}]

    for name in ANNOTATORS:
        while task := studio.get_next_task(workspace, name):
            assert not task["annotations"]
            studio.annotate_task(task, build_result("spoof"), name)
    assert workspace.studio_push() == []
    assert [sorted(votes) for votes in read_votes(workspace)] == [list(ANNOTATORS)] * 3


def test_viewing_does_not_lock_a_task_and_skipping_reassigns_it(studio_workspace, studio):
    workspace = set_annotators(studio_workspace, "first", "second")
    workspace.select(1, heatmaps=False)
    ((_, task),) = studio.list_round_tasks(workspace)
    owner, (other,) = task["owner"], {"first", "second"} - {task["owner"]}
    assert (
        studio.get_next_task(workspace, "admin", owner)["id"]
        == studio.get_next_task(workspace, owner)["id"]
        == task["id"]
    )
    studio.annotate_task(task, [], was_cancelled=True)
    workspace.studio_push()
    assert studio.get_next_task(workspace, owner) is None
    studio.annotate_task(studio.get_next_task(workspace, other), [], other, was_cancelled=True)
    assert delivery.sync_queues(workspace._context, expect_more=False).unassignable_tokens == {task["data"]["clip_id"]}


def test_an_annotation_without_a_verdict_is_offered_again(studio_workspace, studio):
    studio_workspace.select(1, heatmaps=False)
    ((_, task),) = studio.list_round_tasks(studio_workspace)
    studio.annotate_task(task, build_result("spoof", (0.5, 0.75))[:1])
    assert studio_workspace.studio_pull().skipped == 0
    studio_workspace.studio_push()
    assert studio.get_next_task(studio_workspace, "first")["data"] == task["data"]


def test_status_says_how_to_continue_after_a_skip(studio_workspace, studio):
    def read_progress():
        progress = read_team_progress(workspace._context, read_label_state(workspace._context))
        return progress.votes_left, progress.blocked_items, progress.needs_push

    workspace = set_annotators(studio_workspace, "first", "second")
    workspace.select(1, heatmaps=False)
    studio.annotate_task(studio.list_round_tasks(workspace)[0][1], [], was_cancelled=True)
    workspace.studio_pull()
    assert read_progress() == (1, 0, True) and "curator studio push" in workspace.status().next
    workspace.studio_push()
    assert read_progress() == (1, 0, False)
    (reassigned,) = (task for _, task in studio.list_round_tasks(workspace) if not task["annotations"])
    studio.annotate_task(reassigned, [], was_cancelled=True)
    workspace.studio_pull()
    assert read_progress() == (0, 1, False) and "curator round close" in workspace.status().next


def test_a_lead_who_voted_earlier_gets_only_the_votes_that_others_cannot_give(studio_workspace, studio, proxy):
    def count_waiting(delivery_result):
        return {queue.annotator.partition("@")[0]: queue.waiting for queue in delivery_result.queues}

    workspace = set_annotators(update_config(studio_workspace, studio={"url": proxy.url}))
    limit_members(studio, proxy, "admin")
    workspace.select(1, heatmaps=False)
    studio.annotate_task(studio.list_round_tasks(workspace)[0][1], build_result("spoof"), "admin")
    limit_members(studio, proxy, "admin", "first", "second")
    assert count_waiting(workspace.select(6, heatmaps=False).delivery) == {"admin": 0, "first": 3, "second": 3}
    assert count_waiting(workspace.select(1, votes=3, heatmaps=False).delivery) == {"admin": 1, "first": 4, "second": 4}


def test_watch_retrains_before_a_team_has_used_the_budget(studio_workspace, studio, truth, monkeypatch):
    workspace, picks_at_retraining = set_annotators(studio_workspace, *ANNOTATORS, "fourth"), []
    for name in (*ANNOTATORS, "fourth"):
        studio.get_user_client(name)  # signing in makes them active
    monkeypatch.setattr(watch._Watcher, "_retrain_model", lambda _: picks_at_retraining.append(len(workspace.queue())))
    assert (workspace.watch(36, once=True, heatmaps=False).picked, picks_at_retraining) == (25, [])
    studio.answer_all_tasks(workspace, truth)  # the worst case: every queue is empty
    assert (workspace.watch(once=True).picked, picks_at_retraining) == (36, [30])


def test_a_new_annotator_is_assigned_half_of_the_tasks(studio_workspace, studio):
    studio_workspace.select(8, heatmaps=False)
    workspace = set_annotators(studio_workspace, "first", "second")
    assert [queue.waiting for queue in workspace.studio_push()[0].queues] == [4, 4]
    assert [task["owner"] for _, task in studio.list_round_tasks(workspace)] == ["first"] * 4 + ["second"] * 4
    assert workspace.studio_push()[0].pushed == 0


def test_a_shared_queue_is_used_until_annotators_join(studio_workspace, studio, proxy):
    workspace = set_annotators(update_config(studio_workspace, studio={"url": proxy.url}))
    limit_members(studio, proxy, "admin")
    assert [queue.annotator for queue in workspace.select(3, heatmaps=False).delivery.queues] == ["anyone"]
    open_task, other = (studio.get_next_task(workspace, name, "shared") for name in ("first", "second"))
    assert open_task["id"] != other["id"]
    studio.annotate_task(open_task, build_result("spoof"), "first")
    limit_members(studio, proxy, "admin", "first", "second")
    queues = workspace.studio_push()[0].queues
    assert {queue.annotator: queue.waiting for queue in queues} == {"first@example.org": 1, "second@example.org": 1}
    assert studio.get_next_task(workspace, "second", "shared") is None


def test_a_second_opinion_requires_an_annotator_who_has_not_voted(studio_workspace, studio):
    studio_workspace.select(1, heatmaps=False)
    studio.annotate_task(studio.list_round_tasks(studio_workspace)[0][1], build_result("unsure"))
    with pytest.raises(CuratorError, match="Nobody is left"):
        studio_workspace.second_opinion(heatmaps=False)
    workspace = set_annotators(studio_workspace, "first", "second")
    assert workspace.second_opinion(heatmaps=False).round == 2
    assert studio.get_next_task(workspace, "first") is None
    studio.annotate_task(studio.get_next_task(workspace, "second"), build_result("spoof"), "second")
    counts = workspace.studio_pull()
    assert (counts.new, counts.skipped, workspace.queue()[0].label) == (1, 0, "spoof")


def test_an_ended_round_is_not_served_but_an_open_page_still_counts(studio_workspace, studio):
    studio_workspace.select(6, heatmaps=False)
    ids = {task["id"] for _, task in studio.list_round_tasks(studio_workspace)}
    open_task = studio.get_next_task(studio_workspace, "first")
    assert studio_workspace.cancel_round().freed == 6
    assert studio.get_next_task(studio_workspace, "first") is None
    studio.annotate_task(open_task, build_result("spoof"), "first")
    studio_workspace.select(4, seed=1, heatmaps=False)
    assert studio_workspace.queue(1)[0].label == "spoof"
    new_ids = {task["id"] for _, task in studio.list_round_tasks(studio_workspace)}
    assert not ids & new_ids  # otherwise a stale page could answer another clip


def test_only_unanswered_tasks_behind_the_queue_head_are_withdrawn(studio_workspace, studio):
    studio_workspace.select(9, heatmaps=False)
    tasks = [task for _, task in studio.list_round_tasks(studio_workspace)]
    items = read_label_state(studio_workspace._context).items
    studio.annotate_task(tasks[8], build_result("spoof"))
    studio.get_user_client("first").post(f"/api/tasks/{tasks[7]['id']}/drafts", json={"result": build_result("spoof")})
    assert sync.withdraw_items(studio_workspace._context, items) == items[5:7]
    assert [task["id"] for _, task in studio.list_round_tasks(studio_workspace)] == [
        task["id"] for task in tasks[:5] + tasks[7:]
    ]


def test_watch_continues_a_round_and_keeps_its_open_tasks(studio_workspace, studio, truth):
    workspace = update_config(studio_workspace, selection={"wave": 4})
    workspace.select(16, heatmaps=False)
    before = studio.list_round_tasks(workspace)
    for trial, task in before[:4]:
        studio.annotate_task(task, build_result(truth[trial]))
    open_task = studio.get_next_task(workspace, "first")
    workspace.retrain(adopt=True)  # four labels would not pass validation
    workspace.watch(once=True)
    after = studio.list_round_tasks(workspace)
    assert [task["id"] for _, task in after[:9]] == [task["id"] for _, task in before[:9]]
    assert len(after) == 16 and min(task["id"] for _, task in after[9:]) > before[-1][1]["id"]
    assert studio.get_next_task(workspace, "first")["id"] == open_task["id"]
    assert [entry.label for entry in workspace.queue()[:4]] == [truth[trial] for trial, _ in before[:4]]


def test_follow_returns_when_no_vote_is_missing(studio_workspace, studio, truth, monkeypatch):
    studio_workspace.select(2, heatmaps=False)
    monkeypatch.setattr(push, "time", SimpleNamespace(sleep=lambda _: studio.answer_all_tasks(studio_workspace, truth)))
    assert studio_workspace.studio_push(follow=True) == []
    assert [entry.status for entry in studio_workspace.queue()] == ["labelled"] * 2
    assert studio.get_next_task(studio_workspace, "first") is None


def test_a_round_that_the_first_release_sent_finishes_in_its_own_project(studio_workspace, studio):
    workspace = set_annotators(studio_workspace, "first", "second")
    workspace.select(2, votes=2, heatmaps=False, push=False)
    state = read_label_state(workspace._context)

    def create_project(key, **settings):
        body = {"title": "As released", "description": f"[curator-{key}]", **settings}
        return studio.admin.post("/api/projects/", json=body).raise_for_status().json()["id"]

    media, project = (
        create_project(workspace._context.workspace_key),
        create_project(state.rounds[1].key, maximum_annotations=2),
    )
    tasks = [{"clip_id": item.token, "audio": f"/data/upload/{media}/1-{item.token}.flac"} for item in state.items]
    studio.admin.post(f"/api/projects/{project}/import", json=tasks).raise_for_status()
    for name in ("first", "second"):
        assert workspace.studio_push()[0].pushed == 0
        for task in studio.list_project_tasks(project):
            studio.annotate_task(task, build_result("spoof"), name)
    assert workspace.studio_push() == [] and [entry.votes for entry in workspace.queue()] == [2, 2]


def test_practice_clips_are_never_counted_and_never_gold(studio_workspace, studio, truth):
    assert studio_workspace.studio_practice(44, heatmaps=False).clips == 44
    tasks = studio.list_project_tasks(studio.get_project_ids(studio_workspace)["practice"])
    assert sum("feedback spoof" in task["data"]["note"] for task in tasks) == 22
    studio.annotate_task(tasks[0], build_result("spoof"), "first")
    assert studio_workspace.studio_pull().new == 0
    assert studio_workspace.select(1, known=10, heatmaps=False, push=False).known == 4


def test_an_outdated_labelling_page_is_replaced(studio_workspace, studio):
    studio_workspace.select(1, heatmaps=False)
    url = f"/api/projects/{studio.get_project_ids(studio_workspace)['first']}/"
    expected = studio.admin.get(url).json()["label_config"]
    outdated = expected.replace("<Style>", "<Style>/* outdated */")
    assert studio.admin.patch(url, json={"label_config": outdated}).json()["label_config"] != expected
    studio_workspace.studio_push()
    assert studio.admin.get(url).json()["label_config"] == expected
