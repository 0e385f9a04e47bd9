"""The built-in countermeasure networks and their front ends."""
