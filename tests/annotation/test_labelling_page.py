"""The labelling page in a browser. Loading it takes seconds, so a test checks several behaviours."""

import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from curator.annotation import delivery
from kit.browser import LAPTOP_VIEWPORT, close_guide, play_audio, sign_in_as, submit_verdict, wait_for_clip
from kit.sounds import make_call, make_stereo_call, write_audio
from kit.studio import build_result, read_votes

PLAYING_URLS = "[...document.querySelectorAll('audio')].filter(audio => !audio.paused).map(audio => audio.src)"


def open_page(new_page, studio, user, url):
    page = new_page()
    sign_in_as(page, studio.get_user_client(user))
    page.goto(url)
    return page


def assert_only_player(page, key, url):
    """Press `key`, and wait until nothing but `url` plays."""
    page.keyboard.press(key)
    page.wait_for_function(f"url => String({PLAYING_URLS}.map(src => src.includes(url))) == 'true'", arg=url)


def measure_contrast(locator):
    pixels = np.asarray(Image.open(io.BytesIO(locator.screenshot(animations="disabled"))).convert("L"))
    return int(pixels.max()) - int(pixels.min())


def test_a_segment_of_a_call_has_one_time_axis_one_player_and_visible_choices(
    studio_workspace, studio, new_page, tmp_path
):
    turns = [make_call([index], pause=1.5) for index in range(6)]
    studio_workspace.add(write_audio(tmp_path / "call.wav", make_stereo_call(turns)), name="calls")
    (queue,) = studio_workspace.select(1, set=["calls"]).delivery.queues
    ((_, task),) = studio.list_round_tasks(studio_workspace)
    page = open_page(new_page, studio, "first", queue.url)
    close_guide(page)
    wait_for_clip(page)

    heatmap, player, context = (page.locator(name).first.bounding_box() for name in (".heatmap", "canvas", ".context"))
    assert (heatmap["x"], heatmap["width"]) == pytest.approx((player["x"], player["width"]), abs=1)
    assert heatmap["height"] > 150 and context["y"] + context["height"] < LAPTOP_VIEWPORT["height"] - 50

    assert task["data"]["excerpt"] in play_audio(page, "e")
    urls = {name: page.locator(f"audio.{name}").get_attribute("src") for name in ("turns", "side")}
    assert_only_player(page, "c", urls["turns"])
    assert_only_player(page, "s", urls["side"])
    page.wait_for_function("document.querySelector('audio.side').currentTime > 0")
    page.evaluate("Htx.annotationStore.selected.names.get('audio')._ws.rate = 0.1")  # so that it cannot end by itself
    assert_only_player(page, "Space", task["data"]["audio"])
    assert_only_player(page, "e", task["data"]["excerpt"])

    page.mouse.move(player["x"] + 300, player["y"] + 50)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -20)
    page.keyboard.up("Control")
    page.wait_for_function(
        f"document.querySelector('.heatmap').getBoundingClientRect().width > {1.5 * player['width']}"
    )
    page.mouse.wheel(100, 0)
    page.wait_for_function(f"document.querySelector('.heatmap').getBoundingClientRect().x < {player['x'] - 10}")
    page.wait_for_function(
        """playerX => {
            const {visualizer} = Htx.annotationStore.selected.names.get('audio')._ws;
            const {x, width} = document.querySelector('.heatmap').getBoundingClientRect();
            return Math.abs(width - visualizer.zoomedWidth) + Math.abs(playerX - x - visualizer.getScrollLeftPx()) < 4;
        }""",
        arg=player["x"],
    )

    for theme in ("light", "dark"):
        page.evaluate("theme => document.documentElement.dataset.colorScheme = theme", theme)
        assert measure_contrast(page.locator(".verdict .ant-radio").first) > 80

    studio_workspace.forget(["call"], confirm=True)
    assert not any(studio.admin.get(url).is_success for url in urls.values())


def test_an_answer_needs_a_verdict_and_survives_an_outage_and_the_waiting_notice(studio_workspace, studio, new_page):
    (queue,) = studio_workspace.select(1, heatmaps=False).delivery.queues
    delivery.sync_queues(studio_workspace._context, expect_more=True)
    page = open_page(new_page, studio, "first", queue.url)
    close_guide(page)
    wait_for_clip(page)
    assert page.locator(".heatmap").is_hidden() and page.locator(".excerpt").is_hidden()

    player = page.locator("canvas").first.bounding_box()
    page.keyboard.press("a")
    page.mouse.move(player["x"] + 100, player["y"] + 50)
    page.mouse.down()
    page.mouse.move(player["x"] + 300, player["y"] + 50, steps=3)
    page.mouse.up()
    page.keyboard.press("Control+Enter")
    page.get_by_text("A marked artefact alone is not an answer").wait_for()
    page.get_by_role("button", name="OK", exact=True).click()
    page.get_by_text("A marked artefact alone is not an answer").wait_for(state="hidden")

    page.route("**/api/**", lambda route: route.abort("connectionrefused"))
    page.keyboard.press("2")
    page.keyboard.press("Control+Enter")
    page.get_by_text("Keep this page open").wait_for()
    page.unroute("**/api/**")
    page.get_by_text("You are up to date").wait_for()
    assert (studio_workspace.studio_pull().new, read_votes(studio_workspace)) == (1, [{"first": "spoof"}])

    page.get_by_role("button", name="Previous task").click()
    page.locator("[name=Spoof]:checked").wait_for(state="attached")
    page.keyboard.press("1")
    studio_workspace.select(1, heatmaps=False)
    page.evaluate("window.isSameDocument = true")
    page.wait_for_timeout(11_000)  # longer than any timer that leaves the notice
    assert page.evaluate("window.isSameDocument")
    with page.expect_response(lambda response: response.request.method == "PATCH" and "/annotations/" in response.url):
        page.keyboard.press("Control+Enter")
    studio_workspace.studio_pull()
    assert read_votes(studio_workspace) == [{"first": "bonafide"}, {}]

    page.get_by_role("button", name="Next task").click()
    page.locator(".verdict:not(:has(input:checked))").wait_for()


def test_a_visitor_cannot_see_or_change_an_answer(studio_workspace, studio, new_page):
    studio_workspace.select(1, heatmaps=False)
    ((_, task),) = studio.list_round_tasks(studio_workspace)
    studio.annotate_task(task, build_result("bonafide"))
    page, whoami_routes, writes = new_page(), [], []
    sign_in_as(page, studio.get_user_client("second"))
    page.route("**/api/current-user/whoami*", lambda route: whoami_routes.append(route))
    page.goto(f"{studio.url}/projects/{task['project']}/data?task={task['id']}", wait_until="commit")
    page.locator(".verdict").wait_for(state="attached")
    assert page.locator(".verdict").is_hidden()  # while the page does not know its user yet
    for route in whoami_routes:
        route.continue_()
    page.get_by_title("second@example.org").first.wait_for()
    wait_for_clip(page)
    assert page.locator(".verdict").is_hidden() and page.get_by_role("button", name="Update").is_hidden()

    page.on("request", lambda request: request.method != "GET" and "/api/" in request.url and writes.append(request))
    page.keyboard.press("2")
    page.keyboard.press("Control+Enter")
    assert task["data"]["audio"] in play_audio(page)
    assert not writes and page.locator("[name='Bona fide']").is_checked()


def test_practice_links_to_the_queue_which_loads_new_clips_by_itself(studio_workspace, studio, new_page):
    studio_workspace.select(1, heatmaps=False)
    studio.annotate_task(studio.list_round_tasks(studio_workspace)[0][1], build_result("spoof"))
    (queue,) = delivery.sync_queues(studio_workspace._context, expect_more=True).queues
    page = open_page(new_page, studio, "first", studio_workspace.studio_practice(2, heatmaps=False).url)
    close_guide(page)
    for _ in range(2):
        page.locator(".verdict:not(:has(input:checked))").wait_for()
        wait_for_clip(page)
        submit_verdict(page, "spoof")
    link = page.get_by_role("link", name="Open your queue")
    expect(link).to_have_attribute("href", queue.url.removeprefix(studio.url), timeout=60_000)
    link.click()
    page.get_by_text("You are up to date").wait_for()
    expect(page.get_by_role("dialog")).to_have_count(0)

    studio_workspace.select(1, heatmaps=False)
    page.locator(".verdict").wait_for()  # with no key pressed
