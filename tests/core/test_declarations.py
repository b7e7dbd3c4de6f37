"""An op's declaration tells transforms, and mypy, all that they need."""

import ast
import re
import textwrap
from pathlib import Path

import pytest

import eagerflow as tf
from eagerflow.core.op import OPS
from eagerflow.core.program import ProgramRecorder
from eagerflow.core.resource import resource_of

PACKAGE = Path(tf.__file__).parent


def test_no_code_tests_for_an_op_of_another_file():
    """By identity with an op that it imports, or by the name of any."""
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py")}
    declaration = re.compile(r"^([A-Z_0-9]+)(?:: \w*Op\b.*)? = (?:Op|elementwise)\(", re.MULTILINE)
    declared = {path: set(declaration.findall(text)) for path, text in sources.items()}
    constants = set().union(*declared.values())
    assert len(constants) > 50
    found = []
    for path, text in sources.items():
        for comparison in ast.walk(ast.parse(text)):
            if isinstance(comparison, ast.Compare):
                words = set(re.findall(r"(?:Effect\.)?\w+", ast.unparse(comparison)))
                names = words & OPS.keys() if words & {"name", "op_name"} else set()
                found += [(path.name, op) for op in names | (words & constants - declared[path])]
    assert found == []


def test_an_optimizer_step_takes_its_resources_as_inputs():
    w, optimizer = tf.Variable([1.0], name="w"), tf.optimizers.Adam()
    optimizer.build([w])
    with ProgramRecorder() as recorder:
        optimizer.apply([tf.ones([1])], [w])
    program = recorder.program([])
    written = [program.resources_of(each) for each in program.instructions if each.op.writes]
    changed = [each for each in (w, *optimizer.variables) if "learning_rate" not in each.name]
    assert len(written) == 1
    assert set(written[0]) == {resource_of(each.handle) for each in changed}


def test_mypy_catches_wrong_calls(tmp_path):
    mypy = pytest.importorskip("mypy.api")
    source = """
        from eagerflow.core.tensor import Tensor
        from eagerflow.math.reductions import SUM

        def calls(x: Tensor) -> None:
            total: Tensor = SUM.run((x,), ((0,), False))
            SUM.run((x,), ((0,),))  # wrong: too few attrs
            SUM.run((x,), (False, (0,)))  # wrong: in another order
            SUM.run((x,))  # wrong: none
            SUM.run((1.0,), ((0,), False))  # wrong: no tensor
            count: int = SUM.run((x,), ((0,), False))  # wrong: it gives a tensor
    """
    path = tmp_path / "calls.py"
    path.write_text(textwrap.dedent(source))
    root = PACKAGE.parent
    options = ["--config-file", str(root / "pyproject.toml"), "--cache-dir", f"{root}/.mypy_cache"]
    report, *_ = mypy.run([*options, str(path), str(PACKAGE / "core" / "op.py")])
    flagged = {int(number) for number in re.findall(r"calls.py:(\d+): error", report)}
    lines = enumerate(source.splitlines(), 1)
    assert flagged == {number for number, line in lines if "# wrong" in line}
