"""`function`: records a call, optimises the recording, and replays it on arrays.

signatures.py arguments meet an `input_signature`
keys.py       which calls are alike
tracer.py     a call becomes a `Program`
passes.py     programs become shorter ones
fusion.py     runs of elementwise ops become one kernel
replay.py     a program becomes a Python function over arrays
recordings.py whether a program still holds, and its results as tensors
functions.py  when to record, to replay, or to run eagerly
"""
