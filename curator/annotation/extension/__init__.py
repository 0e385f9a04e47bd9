"""An extension that runs inside the Label Studio server, with this directory on its PYTHONPATH.

These modules import only the server's packages, and curator never imports them.
"""
