"""Order-preserving maps over the cores of one machine."""
