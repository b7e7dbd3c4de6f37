"""`function`: records a call, optimises the record, and replays it on arrays.

signatures.py arguments meet an `input_signature`
keys.py       which calls are alike
tracer.py     a call becomes a `Trace`
passes.py     traces become shorter ones
fusion.py     runs of elementwise ops become one kernel
replay.py     a trace becomes a Python function over arrays
recordings.py whether a trace still holds, and its results as tensors
functions.py  when to record, to replay, or to run eagerly
"""
