"""`curator demo`: the whole loop on built-in speech."""
