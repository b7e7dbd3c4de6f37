"""Control flow.

Eagerly, these are Python's own branches and loops, so gradients follow them. Inside `function` each
is one op: see `tracing.bodies`. Inside `vmap` the examples may disagree: see `batched`.
"""
