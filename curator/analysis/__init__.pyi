from . import dataframes as dataframes
from . import drift as drift
from . import explanations as explanations
from . import similar_trials as similar_trials
from .checks.runner import check_workspace as check_workspace
