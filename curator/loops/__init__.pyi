from . import simulate as simulate
from . import watch as watch
