"""Decoding, mixing to mono and resampling, for files, arrays and live input."""
