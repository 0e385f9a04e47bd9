"""Reading labels from the export of an external Label Studio project."""

import base64
import json

import pytest

from curator import CuratorError
from curator.manifests.entries import ManifestOptions
from curator.manifests.labels import read_labels
from kit.manifests import write_json_lines
from kit.sounds import write_clips


def make_studio_task(audio, *results, user=1):
    annotation = {"completed_by": user, "result": [{"from_name": name, "value": value} for name, value in results]}
    return {"id": 1, "data": {"url": audio}, "annotations": [annotation]}


def test_an_export_from_an_external_label_studio_project(tmp_path):
    region = {"start": 1.5, "end": 3, "labels": ["Fake"]}
    tasks = [
        make_studio_task(
            "/data/upload/3/0a1b2c3d-a.wav", ("quality", {"choices": ["Noisy"]}), ("who", {"choices": ["Real"]})
        ),
        make_studio_task("/data/local-files/?d=tuesday/b%20c.wav", ("who", region), user={"email": "ann@example.org"}),
    ]
    (tmp_path / "full.json").write_text(json.dumps(tasks))
    (tmp_path / "flat.csv").write_text(
        "annotation_id,annotator,url,created_at,id,quality,who\n"
        "1,1,/data/upload/3/0a1b2c3d-a.wav,2025-01-01T00:00:00Z,1,Noisy,Real\n"
        '2,ann@example.org,/data/local-files/?d=tuesday/b%20c.wav,2025-01-01T00:00:00Z,2,,"'
        + json.dumps([region]).replace('"', '""')
        + '"\n'
    )
    for name in ("full.json", "flat.csv"):
        assert [
            (row.path, row.start, row.end, row.label, row.annotator) for row in read_labels(tmp_path / name)[0]
        ] == [
            ("a.wav", 0, None, "bonafide", "Label Studio user 1"),
            ("tuesday/b c.wav", 1.5, 3, "spoof", "ann@example.org"),
        ]
    (tmp_path / "full.json").write_text(json.dumps([make_studio_task("a.wav", ("topic", {"choices": ["Sport"]}))]))
    with pytest.raises(CuratorError, match=r"none of its answers is a label \(Sport\)"):
        read_labels(tmp_path / "full.json")


FAKE_CHOICE = ("who", {"choices": ["Fake"]})


@pytest.mark.parametrize(
    ("data", "span"),
    [
        ({"start": 30, "end": 36}, (None, 30, 36)),
        ({"offset": 30, "duration": 6, "audio_channel": 1}, (1, 30, 36)),
        ({"start_ms": 30_000, "end_ms": 36_000, "clip_id": "call"}, (None, 30, 36)),
        ({"duration": 60}, (None, 0, None)),
    ],
)
def test_span_in_task_data_limits_the_label(tmp_path, data, span):
    task = make_studio_task("call.wav", ("verdict", {"choices": ["Fake"]}))
    task["data"] |= data
    (row,), _ = read_labels(write_json_lines(tmp_path / "export.json", [[task]]))
    assert (row.channel, row.start, row.end) == span


def test_region_in_a_task_with_a_start_is_ambiguous(tmp_path):
    task = make_studio_task("call.wav", ("who", {"start": 1, "end": 2, "labels": ["Fake"]}))
    task["data"] |= {"start": 30, "end": 36}
    path = write_json_lines(tmp_path / "export.json", [[task]])
    with pytest.raises(CuratorError, match="--column start= --column end="):
        read_labels(path)
    (row,), _ = read_labels(path, ManifestOptions(columns={"start": "", "end": ""}))
    assert (row.start, row.end) == (1, 2)


@pytest.mark.parametrize("is_in_annotation", [False, True])
def test_corrected_prediction_is_a_label_and_an_unedited_one_is_not(tmp_path, is_in_annotation):
    tasks = []
    for name, predicted in {"corrected.wav": "Real", "unedited.wav": "Fake"}.items():
        tasks.append(task := make_studio_task(name, FAKE_CHOICE))
        prediction = {"id": 7, "result": [{"from_name": "who", "value": {"choices": [predicted]}}]}
        task["predictions"] = [7 if is_in_annotation else prediction]
        task["annotations"][0] |= {"parent_prediction": 7, "prediction": prediction if is_in_annotation else {}}
        task["annotations"][0]["result"][0]["origin"] = "prediction"
    (row,), counts = read_labels(write_json_lines(tmp_path / "export.json", [tasks]))
    assert (row.path, row.label, counts.left_out) == ("corrected.wav", "spoof", {"with no label by a person": 1})


def test_cloud_address_matches_the_file_with_the_longest_common_suffix(empty_workspace, tmp_path):
    write_clips(tmp_path / "pool", ["mon/a.wav", "tue/a.wav", "b c.wav", "d.wav"])
    empty_workspace.add(tmp_path / "pool")

    def label_urls(*urls):
        export = write_json_lines(tmp_path / "export.json", [[make_studio_task(url, FAKE_CHOICE) for url in urls]])
        return [row.path.removeprefix(f"{tmp_path}/pool/") for row in empty_workspace.label(export, dry_run=True).rows]

    proxy_url = f"/tasks/1/resolve/?fileuri={base64.urlsafe_b64encode(b's3://bucket/x/d.wav').decode()}"
    actual = label_urls("gs://bucket/x/tue/a.wav", "https://storage.invalid/x/b%20c.wav?signature=0", proxy_url)
    assert actual == ["tue/a.wav", "b c.wav", "d.wav"]
    with pytest.raises(CuratorError, match="matches several recordings"):
        label_urls("gs://bucket/a.wav")
    with pytest.raises(CuratorError, match=r"both .* match"):
        label_urls("gs://bucket/x/d.wav", "gs://bucket/y/d.wav")
