"""`function`: records a call, and replays it on arrays.

functions.py   replays a call, records it, or runs it eagerly
signatures.py  checks arguments against an `input_signature`
keys.py        decides which calls can share a recording
entries.py     decides when to make another recording, and when to give up
tracer.py      turns a call into a `Program`
guards.py      checks that the program fits another call
recordings.py  replays a program in place of a call
calls.py       does the same under a tape or an accumulator
callbacks.py   calls the user's Python from a replay
pullbacks.py   differentiates a program

bodies.py      a branch or a loop becomes one op, with `speculation.py` and `values.py`
branches.py    that op for `cond`
loops.py       the same for loops, with `loop_op.py`

compiling.py   when a program is compiled
passes.py      programs become shorter ones
fusion.py      runs of elementwise ops become one kernel
joining.py     that kernel becomes part of a product, a reduction or a write
reuse.py       results take the memory of dead inputs
replay.py      a program runs from Python, with `deferring.py` on a GPU
native.py      a program runs as machine code
"""
