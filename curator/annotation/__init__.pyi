from . import client as client
from . import connection as connection
from . import local_server as local_server
from . import practice as practice
from . import projects as projects
from . import push as push
from . import sync as sync
