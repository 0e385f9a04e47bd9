from . import migrate as migrate
from . import transfer as transfer
