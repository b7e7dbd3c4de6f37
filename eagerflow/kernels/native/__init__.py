"""Many CPU kernels as one call of machine code.

A `Plan` is a list of kernel launches. To make one, ordinary kernels run on `PlannedArray`s, which
have a place in memory but no values yet. `machine` then goes through that list without Python.

A kernel reports a *fault* when it meets a case that it does not handle, such as an index out of
range. The run then hands that op to Python, which computes it or raises the error.
"""
