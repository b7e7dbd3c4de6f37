"""`function`: records a call, and replays it on arrays.

functions.py   when to record, to replay, or to run eagerly
signatures.py  arguments meet an `input_signature`
keys.py        which calls are alike
tracer.py      a call becomes a `Program`
guards.py      whether that program fits another call
recordings.py  a program stands in for a call
calls.py       the same under a tape or an accumulator
callbacks.py   a replay calls the user's Python
pullbacks.py   the derivatives of a program

bodies.py      a branch or a loop becomes one op, with `speculation.py` and `values.py`
branches.py    that op for `cond`
loops.py       the same for loops, with `loop_op.py`

compiling.py   when a program is compiled
passes.py      programs become shorter ones
fusion.py      runs of elementwise ops become one kernel
joining.py     that kernel becomes part of a product, a reduction or a write
reuse.py       results take the memory of dead inputs
replay.py      a program runs from Python
native.py      a program runs as machine code
"""
