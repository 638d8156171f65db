"""Gives each program its work: a tile's index, and the part of that tile's blocks that it visits.

`tiles` turns an index into a sequence, a head and rows, for every kernel. A kernel then takes its indices
from `persistent`, if a program works through many tiles; from `split_kv`, if it has one tile, which other
programs may share; or from its program's number.
"""
