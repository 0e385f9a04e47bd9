"""The probe's fit, on arrays: eight voices of which the last three are generators, in two channels."""

from functools import cache

import numpy as np
import pytest
import torch

from curator.learners.probe import fusion
from curator.learners.probe.fit import NO_BAG, ProbeTrainingData, fit_head
from curator.learners.probe.kernel import KernelTable
from curator.learners.probe.learner import average_heads
from curator.metrics.detection import compute_eer
from curator.models.base import compute_score
from curator.models.networks.probe import KernelHead

WIDTH, POOL_SIZE = 40, 400
VOICES, ARTEFACT, CHANNEL = torch.randn(10, WIDTH, generator=torch.Generator().manual_seed(0)).split([8, 1, 1])


@cache
def generate_clips(count, spoof_fraction, seed):
    rng = torch.Generator().manual_seed(seed)
    spoof = torch.rand(count, generator=rng) < spoof_fraction
    voice = torch.where(spoof, torch.randint(5, 8, (count,), generator=rng), torch.randint(5, (count,), generator=rng))
    features = 0.4 * VOICES[voice] + 0.7 * spoof[:, None] * ARTEFACT + torch.randn(count, WIDTH, generator=rng)
    return features, 1 - 2.0 * spoof


def fit_toy_head(signs, *, spoof_fraction=0.5, trusted=False, bags=None, base=0, channel=None, side_size=1):
    """Fit with `signs` on the first pool clips. The base set is in another channel, and its CM is accurate."""
    pool = generate_clips(POOL_SIZE, spoof_fraction, 1)[0]
    base_features, base_signs = (part[:base] for part in generate_clips(60, 0.5, 2))
    head = KernelHead.from_feature_groups([("layers", pool)])
    clean = pool[: 0 if channel is None else 50]
    augmented = clean if channel is None else clean + channel
    table = KernelTable(head.standardize(pool), clean=head.standardize(clean), augmented=head.standardize(augmented))
    table.add_rows(head.standardize(base_features - 2 * CHANNEL))
    signs = torch.cat([signs, torch.zeros(POOL_SIZE - len(signs)), base_signs]).numpy()
    rows = np.arange(len(signs))
    is_pool, kernel = rows < POOL_SIZE, table.matrix.numpy()
    data = ProbeTrainingData(
        signs=signs,
        reliabilities=np.full(len(rows), 0.5),
        is_trusted=(signs != 0) & is_pool & trusted,
        is_picked=np.full(len(rows), not trusted),
        domains=(~is_pool).astype(int),
        is_sampled=is_pool,
        recordings=rows // side_size,
        channels=np.zeros(len(rows), int),
        bags=np.full(len(rows), NO_BAG) if bags is None else bags.numpy(),
    )
    fit, familiarity = fit_head(kernel, data), fusion.fit_familiarity(kernel, ~is_pool, is_pool)
    tensors = table.compute_head_tensors(
        torch.from_numpy(rows), torch.from_numpy(np.stack([fit.duals, familiarity], 1))
    )
    tensors |= fusion.fit_base_scale(10 * base_signs, base_signs) if base else {}
    return head.with_tensors(tensors), fit


def compute_miss_rate(head):
    features, signs = generate_clips(600, 0.5, 3)
    return (compute_score(head(features[signs > 0], None)) < 0).float().mean()


def compute_test_eer(head):
    features, signs = generate_clips(600, 0.5, 3)
    scores = compute_score(head(features, None)).numpy()
    return compute_eer(scores[signs > 0], scores[signs < 0])


def get_true_signs(spoof_fraction=0.5):
    return generate_clips(POOL_SIZE, spoof_fraction, 1)[1]


def test_label_noise_is_estimated_and_barely_raises_the_eer():
    flips = torch.where(torch.rand(POOL_SIZE, generator=torch.Generator().manual_seed(4)) < 0.33, -1, 1)
    (clean_head, clean_fit), (noisy_head, noisy_fit) = (
        fit_toy_head(get_true_signs()),
        fit_toy_head(get_true_signs() * flips),
    )
    assert clean_fit.label_noise < 0.5 < 2 < noisy_fit.label_noise
    assert compute_test_eer(clean_head) < 0.03
    assert compute_test_eer(noisy_head) < 0.06


@pytest.mark.parametrize("spoof_fraction", [0.5, 0.25])
def test_trusted_bonafide_labels_alone_detect_spoofs_and_their_fraction(spoof_fraction):
    head, fit = fit_toy_head(
        get_true_signs(spoof_fraction)[:150].clamp(min=0), spoof_fraction=spoof_fraction, trusted=True
    )
    assert compute_test_eer(head) < 0.06
    assert fit.prior.spoof_fraction == pytest.approx(spoof_fraction, abs=0.16)


def test_trusted_bonafide_labels_detect_nothing_in_a_pool_without_spoofs():
    head, fit = fit_toy_head(get_true_signs(0)[:150], spoof_fraction=0, trusted=True, base=60)
    assert fit.prior.spoof_fraction < 0.1
    assert compute_miss_rate(head) < 0.1


def test_bonafide_labels_of_one_speaker_do_not_reject_the_others():
    features, signs = generate_clips(POOL_SIZE, 0.5, 1)
    is_first_voice = (features @ VOICES[:5].T).argmax(1) == 0
    head, fit = fit_toy_head(1.0 * (is_first_voice & (signs > 0)), trusted=True, base=60)
    assert fit.prior.spoof_fraction < 0.05  # the other voices are not taken for spoofs
    assert compute_miss_rate(head) < 0.3


def test_call_labels_find_the_spoofed_segments():
    calls = get_true_signs(0.15).view(-1, 5)
    spoofed = (calls < 0).any(1, keepdim=True).expand_as(calls)
    bags = torch.where(spoofed, torch.arange(len(calls))[:, None], NO_BAG).flatten()
    head, fit = fit_toy_head((~spoofed).flatten().float(), spoof_fraction=0.15, trusted=True, bags=bags)
    assert compute_test_eer(head) < 0.05
    assert fit.prior.spoof_fraction < 0.4  # copying each call's label to its segments would make it 1


def test_listeners_who_often_err_do_not_raise_a_scarce_prior():
    flips = torch.where(torch.rand(POOL_SIZE, generator=torch.Generator().manual_seed(4)) < 0.37, -1, 1)
    head, fit = fit_toy_head(get_true_signs(0.02) * flips, spoof_fraction=0.02, base=60)
    assert fit.prior.spoof_fraction < 0.05
    assert fit.prior.error_rate == pytest.approx(0.37, abs=0.05)
    assert compute_miss_rate(head) < 0.02


def test_two_labelled_spoofs_rank_the_other_scarce_spoofs_first():
    truth = get_true_signs(0.03)
    labels = torch.zeros(POOL_SIZE).index_fill(0, torch.nonzero(truth < 0)[:2, 0], -1)
    labels[:50] = truth[:50]
    scores = fit_toy_head(labels, spoof_fraction=0.03)[1].held_out_scores
    assert (truth[np.argsort(scores)[:40].tolist()] < 0).sum() >= 0.8 * (truth < 0).sum()


def test_a_labelled_spoof_makes_its_side_suspect():
    labels = get_true_signs(0.03)[:100] * (torch.arange(100) % 4 == int(torch.nonzero(get_true_signs(0.03) < 0)[0]) % 4)
    first_side = int(torch.nonzero(labels < 0)[0]) // 4
    probabilities = fit_toy_head(labels, spoof_fraction=0.03, side_size=4)[1].bonafide_probabilities
    assert probabilities[4 * first_side] < 0.25 < 0.9 < np.median(probabilities)


def test_a_large_train_set_from_another_domain_does_not_outweigh_the_pools_labels():
    (pool, signs), (train, train_signs) = generate_clips(POOL_SIZE, 0.05, 1), generate_clips(1500, 0.5, 2)
    # In the train set the pool's artefact marks bona fide clips.
    features = torch.cat([pool, train + 0.7 * train_signs[:, None] * ARTEFACT - 2 * CHANNEL]) / WIDTH**0.5
    rows = np.arange(len(features))
    is_pool = rows < POOL_SIZE
    data = ProbeTrainingData(
        signs=torch.cat([signs, train_signs]).numpy(),
        reliabilities=np.full(len(rows), 0.5),
        is_trusted=is_pool,
        is_picked=is_pool,
        domains=(~is_pool).astype(int),
        is_sampled=is_pool,
        recordings=rows,
        channels=np.zeros(len(rows), int),
        bags=np.full(len(rows), NO_BAG),
    )
    scores = fit_head((features @ features.T + 1).numpy(), data).held_out_scores[is_pool]
    assert compute_eer(scores[signs > 0], scores[signs < 0]) < 0.1


def test_augmented_pairs_make_the_score_invariant_to_the_channel():
    channel, features = 0.5 * ARTEFACT + 0.5 * CHANNEL, generate_clips(600, 0.5, 3)[0]
    plain_shift, invariant_shift = (
        (compute_score(head(features + channel, None)) - compute_score(head(features, None))).mean().abs()
        for head in (fit_toy_head(get_true_signs())[0], fit_toy_head(get_true_signs(), channel=channel)[0])
    )
    assert invariant_shift < 0.6 * plain_shift


def test_the_base_cm_has_weight_on_base_audio_and_almost_none_on_the_pool():
    head, features = fit_toy_head(get_true_signs(), base=60)[0], generate_clips(600, 0.5, 3)[0]
    on_pool, on_base = (
        (
            compute_score(head(audio, torch.full((600,), 10.0))) - compute_score(head(audio, torch.full((600,), -10.0)))
        ).mean()
        for audio in (features, features - 2 * CHANNEL)
    )
    assert on_pool < 0.5
    assert on_base > 4


def test_the_averaged_head_scores_the_mean_of_different_heads():
    features, in_first_half = generate_clips(600, 0.5, 3)[0], torch.arange(100) < 50
    first, second = (fit_toy_head(get_true_signs()[:100] * mask)[0] for mask in (in_first_half, ~in_first_half))
    averaged = first.with_tensors(average_heads([first.state_dict(), second.state_dict()], threshold=0.5, scale=3))
    scores = [compute_score(head(features, None)) for head in (first, second, averaged)]
    assert (scores[0] - scores[1]).abs().mean() > 0.0125
    torch.testing.assert_close(scores[2], 3 * ((scores[0] + scores[1]) / 2 - 0.5), atol=1e-3, rtol=0)


def test_a_truncated_kernel_table_equals_one_without_the_removed_rows():
    pool, removed, added = (generate_clips(POOL_SIZE, 0.5, 1)[0] / WIDTH**0.5).split([300, 60, 40])
    truncated, expected = (KernelTable(pool, clean=pool[:20], augmented=pool[:20] + CHANNEL / 10) for _ in range(2))
    truncated.add_rows(removed)
    truncated.truncate(len(pool))
    for table in (truncated, expected):
        table.add_rows(added)
    torch.testing.assert_close(truncated.matrix, expected.matrix)
    rows, duals = torch.arange(290, 340), torch.linspace(-1, 1, 100).view(50, 2)
    torch.testing.assert_close(truncated.compute_head_tensors(rows, duals), expected.compute_head_tensors(rows, duals))
