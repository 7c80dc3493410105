"""Evaluation protocols, selected by `SETTING`. Each plans the segments of a stream."""
