from . import figures as figures
from . import shap_methods as shap_methods
