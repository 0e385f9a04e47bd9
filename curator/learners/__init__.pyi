from . import distillation as distillation
from . import training as training
from .base import LEARNERS as LEARNERS
from .base import CandidateModel as CandidateModel
from .base import Learner as Learner
from .base import TrainingJob as TrainingJob
from .base import create_learner as create_learner
