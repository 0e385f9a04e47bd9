from .audio.decode import read_audio as read_audio
from .detection.detector import Detector as Detector
from .errors import CuratorError as CuratorError
from .models.serialization import load_model as load_model
from .workspace import Workspace as Workspace
from .workspace import evaluate_scores as evaluate_scores
