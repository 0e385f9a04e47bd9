from . import close as close
from . import scope as scope
from . import second_opinion as second_opinion
from . import select as select
