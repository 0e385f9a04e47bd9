from . import label_import as label_import
from . import rules as rules
