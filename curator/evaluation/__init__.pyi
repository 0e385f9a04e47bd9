from . import estimators as estimators
from . import labelled_sets as labelled_sets
from . import prevalence as prevalence
from . import score_files as score_files
from . import scoring as scoring
