from . import assemble as assemble
from . import erasure as erasure
from . import export as export
from . import registration as registration
from . import relink as relink
from . import sets as sets
from . import trial_details as trial_details
