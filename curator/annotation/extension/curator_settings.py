"""The Django settings module: Label Studio's settings, plus the extension."""

import os

# Label Studio's settings module reads `django.conf.settings` while it is imported, and must find itself there.
os.environ["DJANGO_SETTINGS_MODULE"] = "label_studio.core.settings.label_studio"

from core.settings.base import MIDDLEWARE, REST_FRAMEWORK

# The next import loads the REST framework's views, which read the permission classes only once.
REST_FRAMEWORK["DEFAULT_PERMISSION_CLASSES"].append("curator_hooks.AuthorPermission")

from label_studio.core.settings.label_studio import *  # noqa: E402, F403

MIDDLEWARE.append("curator_hooks.create_script_middleware")
