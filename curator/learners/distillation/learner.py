"""Training a small student network on the labels, and on the parent model's scores for the unlabelled pool."""

from dataclasses import replace

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.inference.held_out import HeldOutScores, store_held_out_scores
from curator.inference.outputs import score_trials
from curator.inference.stored_models import move_to_inference_device, score_labelled_trials
from curator.labels.splits import has_both_classes, sample_per_class, sample_trials
from curator.learners.base import CandidateModel, Learner, TrainingJob
from curator.learners.distillation.calls import average_targets_by_side, trim_segment_silence
from curator.learners.distillation.fusion import fit_fusion
from curator.learners.distillation.readout import fit_readout, sample_call_trials
from curator.learners.network import recipes
from curator.learners.network.batches import Example
from curator.learners.network.learner import build_labelled_examples, build_pseudo_labelled_examples, train_network
from curator.metrics.calibration import fit_calibration
from curator.models.base import Countermeasure
from curator.models.networks.student import Student, StudentNetwork
from curator.types import BONAFIDE, Floats, Trial

_CROPS_PER_CLIP = 4  # the pool is subsampled so that training draws each clip this often; a heuristic
_FUSION_BASE_CLIPS_PER_CLASS = 250  # for fitting the score fusion; limits scoring time
_FUSION_POOL_CLIPS = 800  # likewise
_MIN_FUSION_CLIPS = 5  # of each base class and of the pool, below which there is no fusion; a heuristic


class DistillationLearner(Learner):
    def train_candidate(self, context: Context, job: TrainingJob) -> CandidateModel:
        data, steps = job.data, context.config.training.compress_steps
        max_count = steps * recipes.STUDENT_BATCH_SIZE // _CROPS_PER_CLIP
        pseudo_labelled = build_pseudo_labelled_examples(context, job.parent, data, job.index, max_count)
        labelled = build_labelled_examples(context, data, data.annotated + data.unknown)
        pool = labelled + average_targets_by_side(pseudo_labelled, labelled)
        if not pool:
            raise CuratorError(
                "Distillation needs pool trials with speech, and found none. Run `curator add DIRECTORY`."
            )
        base = build_labelled_examples(context, data, data.base)
        network = recipes.initialize_network(StudentNetwork, job.seed)
        candidate = train_network(
            context,
            network,
            lambda read: recipes.plan_distillation(base, pool, trim_segment_silence(read), steps=steps, seed=job.seed),
            examples=base + pool,
            description=f"a small network, from {len(base):,} base trials, {len(data.annotated):,} pool labels and "
            f"the teacher's scores for {len(pseudo_labelled):,} more.",
            checkpoint=job.checkpoint,
        )
        return replace(candidate, model=_assemble_student(context, network, job.parent, base, pool))


def _assemble_student(
    context: Context, network: StudentNetwork, teacher: Countermeasure, base: list[Example], pool: list[Example]
) -> Student:
    """Fuse `network` with the teacher's LCNN, if any: it is cheap, and `base` may be only a sample of its corpus."""
    lcnn = teacher.base_network
    lcnn = lcnn.base if isinstance(lcnn, Student) else lcnn
    base_trials, call_trials = [example.trial for example in base], sample_call_trials(pool)
    has_enough_clips = has_both_classes(base_trials, _MIN_FUSION_CLIPS) and len(pool) >= _MIN_FUSION_CLIPS
    student, bonafide_scores = Student(network), list[float]()
    with context.use_temporary_cache(network.fingerprint) as temporary_context:

        def compute_layers(trials: list[Trial]) -> tuple[Floats, list[Trial]]:
            """Return the layers of the network and of the student's base, and the trials that both can score."""
            trials = score_trials(context, student.base, trials)[1] if student.base else trials
            scores, trials = score_trials(temporary_context, network, trials)
            base_layers = [score_trials(context, student.base, trials)[0].richest[:]] if student.base else []
            return np.hstack([scores.richest[:], *base_layers]), trials

        if lcnn is not None and lcnn.kind == "lcnn" and has_enough_clips:
            student.base, base_trials = lcnn, sample_per_class(base_trials, _FUSION_BASE_CLIPS_PER_CLASS)
            pool_trials = sample_trials(call_trials or [example.trial for example in pool], _FUSION_POOL_CLIPS)
            scores, classes = score_labelled_trials(context, lcnn, base_trials)
            calibration = fit_calibration(scores[classes == BONAFIDE], scores[classes != BONAFIDE])
            student.fusion = fit_fusion(compute_layers(base_trials)[0], compute_layers(pool_trials)[0], calibration)
        if call_trials:
            layers, call_trials = compute_layers(call_trials)
            examples = {example.trial.id: example for example in pool}
            student.readout, bonafide_scores = fit_readout([examples[trial.id] for trial in call_trials], layers)
    move_to_inference_device(context, student)
    store_held_out_scores(context, student, HeldOutScores({}, bonafide_scores))
    return student
