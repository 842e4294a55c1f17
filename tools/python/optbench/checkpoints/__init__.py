"""Reads other programs' checkpoints for `optbench check`, `diff` and `advise`.

server.py answers the C++ program, and kinds.py picks the reader of a checkpoint's kind. A reader
fills an Index with lazy Arrays, so no tensor is read before the judge asks for it.
"""
