"""Task assignment, the blind heatmap, and annotator statistics."""

import io
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from curator.annotation.assignment import SHORT_QUEUE_LENGTH, VoteRequest, Workload, assign_items
from curator.annotation.blind_heatmap import WIDTH, build_excerpt, draw_blind_heatmap
from curator.annotation.team import GoldErrors, compute_team_progress
from curator.explain.evidence import compute_class_attribution
from curator.explain.values import Explanation
from curator.labels.annotations import record_snapshot
from curator.labels.state import read_label_state
from curator.types import SAMPLE_RATE, Annotation, StudioSnapshot

ANNOTATORS, TOKENS = ["a", "b", "c", "d"], [f"t{number:02}" for number in range(40)]


@given(
    st.lists(st.tuples(st.integers(1, 3), st.sets(st.sampled_from(ANNOTATORS))), max_size=len(TOKENS)),
    st.lists(st.tuples(st.lists(st.sampled_from(TOKENS)), st.booleans()), min_size=1, max_size=len(ANNOTATORS)),
)
def test_each_item_is_assigned_to_the_required_number_of_eligible_annotators(request_specs, queue_specs):
    requests = [VoteRequest(token, *spec) for token, spec in zip(TOKENS, request_specs, strict=False)]
    workloads = [
        Workload(name, tokens, is_ready=not is_absent, is_absent=is_absent)
        for name, (tokens, is_absent) in zip(ANNOTATORS, queue_specs, strict=False)
    ]
    queues = assign_items(requests, workloads)
    assert {token for tokens in queues.values() for token in tokens} <= {request.token for request in requests}
    for request in requests:
        assignees = [name for name, tokens in queues.items() for token in tokens if token == request.token]
        eligible = queues.keys() - request.excluded_annotators
        assert set(assignees) <= eligible and len(assignees) == len(set(assignees)) == min(
            request.missing_votes, len(eligible)
        )


def test_assignment_is_balanced_in_rank_order_and_stable():
    requests = [VoteRequest(token, 2) for token in TOKENS]
    queues = assign_items(requests, [Workload(name) for name in ANNOTATORS])
    assert all(len(tokens) == 20 and tokens == sorted(tokens) for tokens in queues.values())
    pairs = Counter(tuple(name for name in ANNOTATORS if token in queues[name]) for token in TOKENS)
    assert len(pairs) == 6
    assert assign_items(requests, [Workload(*queue) for queue in queues.items()]) == queues
    assert assign_items(requests, [Workload("a"), Workload("b")], max_queue_length=3) == {
        "a": TOKENS[:3],
        "b": TOKENS[:3],
    }


@pytest.mark.parametrize(
    ("length", "is_absent", "moved_count"),
    [(30, False, 15), (1, False, 0), (1, True, 1), (14, True, SHORT_QUEUE_LENGTH)],
)
def test_an_empty_queue_is_refilled_from_the_tail_of_another(length, is_absent, moved_count):
    tokens = TOKENS[:length]
    slow = Workload("slow", tokens, is_ready=not is_absent, is_absent=is_absent)
    queues = assign_items([VoteRequest(token, 1) for token in tokens], [slow, Workload("quick")])
    assert queues["slow"] == tokens[: length - moved_count] and len(queues["quick"]) == moved_count


def test_the_blind_heatmap_marks_the_attribution_and_hides_its_sign_and_scale(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 65)) / 100
    values[100:160, 20:30] += 1
    wave = np.repeat(np.arange(200, dtype=np.float32), SAMPLE_RATE // 100)
    uncertain = Explanation(wave, rng.normal(size=values.shape), values, 0.01, 0.5, 0.0)
    confident_opposite = replace(uncertain, values=-64 * values, score=-30.0)
    png, other = (
        draw_blind_heatmap(explanation, compute_class_attribution(explanation))
        for explanation in (uncertain, confident_opposite)
    )
    assert png == other
    underlined = np.flatnonzero(np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))[-1, :, 0] == 255) / WIDTH * 2
    assert underlined[[0, -1]] == pytest.approx([1.0, 1.6], abs=0.02)
    (tmp_path / "map.png").write_bytes(png)
    assert build_excerpt(wave, tmp_path / "map.png")[SAMPLE_RATE * 3 // 10] == pytest.approx(130, abs=2)


def test_progress_reports_rate_gold_errors_by_class_and_remaining_time(workspace, truth):
    workspace.select(10, known=4, votes=2, heatmaps=False)
    items, start = read_label_state(workspace._context).items, datetime(2026, 1, 1, tzinfo=UTC)
    seconds = [10 * number + 3600 * (number > 6) for number in range(len(items))]  # with a one-hour gap
    annotations = [
        Annotation(item.token, "anna", "spoof", start + timedelta(seconds=second), origin=item.token, task=item.token)
        for item, second in zip(items, seconds, strict=True)
    ]
    record_snapshot(workspace._context, StudioSnapshot(annotations))
    progress = compute_team_progress(read_label_state(workspace._context))
    (anna,) = progress.annotators
    assert (anna.votes, anna.per_hour) == (14, 360)
    assert anna.gold_errors == {"spoof": GoldErrors(0, 2), "bonafide": GoldErrors(2, 2)}
    assert progress.votes_left > 0 and progress.seconds_left == pytest.approx(10 * progress.votes_left)
