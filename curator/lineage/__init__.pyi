from . import diff as diff
from . import export as export
from . import importing as importing
from . import model_card as model_card
from . import provenance as provenance
from . import versions as versions
