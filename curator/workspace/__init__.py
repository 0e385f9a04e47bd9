"""The Python API. Each CLI command is one call here, with the same names and defaults."""

from curator.workspace.analysis import AnalysisMethods
from curator.workspace.annotation import AnnotationMethods
from curator.workspace.datasets import DatasetsMethods
from curator.workspace.evaluation import EvaluationMethods, evaluate_scores
from curator.workspace.export import ExportMethods
from curator.workspace.labels import LabelsMethods
from curator.workspace.learners import LearnersMethods
from curator.workspace.lineage import LineageMethods
from curator.workspace.loops import LoopsMethods
from curator.workspace.report import ReportMethods
from curator.workspace.rounds import RoundsMethods
from curator.workspace.scoring import ScoringMethods

__all__ = ["Workspace", "evaluate_scores"]


class Workspace(
    AnalysisMethods,
    AnnotationMethods,
    DatasetsMethods,
    EvaluationMethods,
    ExportMethods,
    LabelsMethods,
    LearnersMethods,
    LineageMethods,
    LoopsMethods,
    ReportMethods,
    RoundsMethods,
    ScoringMethods,
):
    """A directory that holds a config, a database, models and caches. Invalid input raises `CuratorError`."""
