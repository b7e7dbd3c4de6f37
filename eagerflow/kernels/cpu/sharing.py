"""The machine code by which threads share a kernel's pieces, without Python or the GIL.

A caller posts its function and arguments on the board (see `pool`), and takes pieces itself. So it
only ever waits for a piece that a helper has begun. If the board is taken, it works alone.
"""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from eagerflow.kernels.cpu.pool import Board

_I32, _I64 = ir.IntType(32), ir.IntType(64)
PIECE_FUNCTION = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I64])
_LOOKS_BETWEEN_YIELDS = 256
_LOOKS_BEFORE_SLEEP = 16384  # some 300 microseconds, which bridges the Python between two kernels


class _Board:
    def __init__(self, builder: Any, address: Any) -> None:
        self._builder, self._address = builder, address

    def at(self, field: int) -> Any:
        return self._builder.gep(self._address, [_I64(field)])

    def __getitem__(self, field: int) -> Any:
        return self._builder.load_atomic(self.at(field), "acquire", 8)

    def __setitem__(self, field: int, value: Any) -> None:
        self._builder.store_atomic(value, self.at(field), "release", 8)

    def add(self, field: int, amount: int) -> Any:
        """Returns the old value."""
        return self._builder.atomic_rmw("add", self.at(field), _I64(amount), "seq_cst")


@contextmanager
def _while(builder: Any, condition: Callable[[], Any]) -> Iterator[None]:
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition(), body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def _call(builder: Any, name: str, result: Any) -> None:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, []), name)
    builder.call(function, [])


def _idle(builder: Any, looks: Any) -> None:
    """One more look has found nothing. Now and then, another thread may have the core."""
    builder.store(count := builder.add(builder.load(looks), _I64(1)), looks)
    if platform.machine().lower() in ("x86_64", "amd64"):
        _call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    if os.name == "posix":
        remainder = builder.urem(count, _I64(_LOOKS_BETWEEN_YIELDS))
        with builder.if_then(builder.icmp_signed("==", remainder, _I64(0))):
            _call(builder, "sched_yield", _I32)


def _take_pieces(builder: Any, board: _Board) -> None:
    claimed = cgutils.alloca_once(builder, _I64)

    def claim() -> Any:
        builder.store(left := board.add(Board.LEFT, -1), claimed)
        return builder.icmp_signed(">", left, _I64(0))

    with _while(builder, claim):  # while a piece is unfinished, its job stays on the board
        function = builder.inttoptr(board[Board.FUNCTION], PIECE_FUNCTION.as_pointer())
        arguments = builder.inttoptr(board[Board.ARGUMENTS], cgutils.voidptr_t)
        builder.call(function, [arguments, builder.sub(builder.load(claimed), _I64(1))])
        board.add(Board.UNFINISHED, -1)


def write_job(builder: Any, address: Any, count: Any, function: Any, arguments: Any) -> None:
    """Calls `function(arguments, piece)` for each piece below `count`, on any thread."""
    own = cgutils.alloca_once(builder, _I64, size=Board.SIZE)
    place = cgutils.alloca_once_value(builder, own)
    with builder.if_then(builder.icmp_signed(">", count, _I64(1))):
        taken = _Board(builder, address).at(Board.TAKEN)
        was_free = builder.extract_value(builder.cmpxchg(taken, _I64(0), _I64(1), "seq_cst"), 1)
        builder.store(builder.select(was_free, address, own), place)
    board, looks = _Board(builder, builder.load(place)), cgutils.alloca_once_value(builder, _I64(0))
    board[Board.FUNCTION] = builder.ptrtoint(function, _I64)
    board[Board.ARGUMENTS] = builder.ptrtoint(arguments, _I64)
    board[Board.UNFINISHED] = count
    board[Board.LEFT] = count
    _take_pieces(builder, board)
    with _while(builder, lambda: builder.icmp_signed(">", board[Board.UNFINISHED], _I64(0))):
        _idle(builder, looks)
    board[Board.TAKEN] = _I64(0)


def write_helper(code: Any, address: Any) -> None:
    """Takes pieces, until there have been none for a while or Python has other work for it."""
    builder = code.builder
    board, looks = _Board(builder, address.address), cgutils.alloca_once_value(builder, _I64(0))

    def stays() -> Any:
        is_patient = builder.icmp_signed("<", builder.load(looks), _I64(_LOOKS_BEFORE_SLEEP))
        return builder.and_(is_patient, builder.icmp_signed("==", board[Board.RECALLED], _I64(0)))

    with _while(builder, stays):
        with builder.if_then(builder.icmp_signed(">", board[Board.LEFT], _I64(0))):
            _take_pieces(builder, board)
            builder.store(_I64(0), looks)
        _idle(builder, looks)
