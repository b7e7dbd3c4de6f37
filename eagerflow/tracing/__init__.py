"""`function`: records a call, optimises the record, and replays it on arrays.

keys.py       which calls are alike
tracer.py     a call becomes a `Trace`
passes.py     traces become shorter ones
fusion.py     runs of elementwise ops become one kernel
replay.py     a trace becomes a Python function over arrays
functions.py  when to record, to replay, or to run eagerly
"""
