"""One table drives the tests of every op. An op without a row fails `test_every_op_has_a_row`."""

from tests.op_table import (  # noqa: F401
    arrays,
    callbacks,
    elementwise,
    images,
    linalg,
    losses,
    networks,
    numerics,
    reductions,
    signal,
    sparse,
    state,
    volumes,
    windows,
)
from tests.op_table.rows import ROWS

CASES = [(name, dtype) for name, row in ROWS.items() for dtype in row.dtypes]
