"""Decoding recordings and segmenting them into trials."""
