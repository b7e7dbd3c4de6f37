"""Trigonometric and hyperbolic functions."""

from __future__ import annotations

import numpy as np

from eagerflow.core.elementwise import Unary, unary
from eagerflow.core.op import keep_inputs
from eagerflow.dtypes import INEXACT

sin: Unary = unary("Sin", np.sin, INEXACT, lambda g, x: g * cos(x), keep_inputs, doc="The sine.")
cos: Unary = unary("Cos", np.cos, INEXACT, lambda g, x: -g * sin(x), keep_inputs, doc="The cosine.")
