import numpy as np
import pytest
import torch

from curator import load_model
from curator.learners.distillation.readout import fit_readout, sample_call_trials
from curator.learners.network.batches import Example
from curator.models.base import compute_score
from curator.models.networks.student import Student, StudentNetwork
from curator.models.serialization import save_model
from curator.trials.recordings import aggregate_by_recording
from curator.types import Span, Trial
from kit.sounds import load_speech

SEGMENTS_PER_CALL = 4


def build_examples(bonafide_count, spoofed_count, suffix="@0.00-1.00"):
    return [
        Example(Trial(0, f"{call}{suffix}", "pool", str(call), "", Span(""), 1.0, digest=f"{call:04}"), float(target))
        for call, target in enumerate([1] * bonafide_count + [0] * spoofed_count)
        for _ in range(SEGMENTS_PER_CALL)
    ]


def build_layers(examples, rng, width=200):
    """Each call has an offset of its own, which a regression with so many features can memorise."""
    offsets = rng.normal(size=(len(examples) // SEGMENTS_PER_CALL, width)).repeat(SEGMENTS_PER_CALL, 0)
    layers = 10 + offsets + 0.3 * rng.normal(size=offsets.shape)
    layers[:, :20] += 5 * np.array([[example.target] for example in examples])
    return layers.astype(np.float32)


def test_the_threshold_holds_for_new_calls():
    rng, examples, new_examples = np.random.default_rng(0), build_examples(100, 6), build_examples(200, 50)
    readout, held_out = fit_readout(examples, build_layers(examples, rng))
    scores = readout(torch.from_numpy(build_layers(new_examples, rng)))[:, 0].detach().numpy()
    call_scores = aggregate_by_recording([example.trial.digest for example in new_examples], scores)[1]
    assert (len(held_out), min(held_out)) == (100, 0)
    assert (call_scores[:200] <= 0).mean() <= 0.04
    assert (call_scores[200:] > 0).mean() <= 0.04


def test_a_large_pool_is_sampled_in_whole_calls_and_keeps_its_spoofs():
    digests = [trial.digest for trial in sample_call_trials(build_examples(2000, 5))]
    assert (len(digests), len(set(digests))) == (3000, 3000 // SEGMENTS_PER_CALL)
    assert {str(call) for call in range(2000, 2005)} <= set(digests)


@pytest.mark.parametrize("arguments", [(100, 5, ""), (100, 0), (19, 5)])
def test_single_clips_and_too_few_calls_get_no_readout(arguments):
    assert sample_call_trials(build_examples(*arguments)) == []


def test_a_stored_student_scores_with_its_readout(tmp_path):
    student, wave = Student(StudentNetwork()).eval().requires_grad_(False), torch.from_numpy(load_speech()[None])
    layers = student(wave)["layers"]
    student.readout = torch.nn.Linear(layers.shape[1], 1).requires_grad_(False)
    save_model(student, tmp_path / "small.safetensors")
    score = compute_score(load_model(tmp_path / "small.safetensors")(wave)).item()
    assert score == pytest.approx(student.readout(layers).item(), abs=1e-4)
