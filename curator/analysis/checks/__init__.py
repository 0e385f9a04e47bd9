"""The integrity and data checks that `check` and `report` run."""
