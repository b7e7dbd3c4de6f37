import re
import shutil
import xml.etree.ElementTree as ET

import numpy as np
import pytest

import eagerflow as tf
from eagerflow.autodiff.explanations import _FIXES
from tests.autodiff.test_strict import FAULTY

CASES = []


def case(cause, needs_debug=False):
    def register(function):
        CASES.append(pytest.param(function, cause, needs_debug, id=function.__name__))

    return register


@case("never watched")
def tensor(tape):
    x = tf.constant(2.0)
    with tape:
        return x * x, x


@case("never watched")
def variable_on_a_selective_tape(tape):
    tape._recorder.watches_variables, w = False, tf.Variable(2.0)
    with tape:
        return w * w, w


@case("numpy", needs_debug=True)
def loss_that_is_itself_from_numpy(tape):
    w = tf.Variable([1.0, 2.0])
    with tape:
        return tf.constant(np.mean((w * 2.0).numpy() ** 2)), w


@case("not trainable")
def frozen(tape):
    w = tf.Variable(2.0, trainable=False)
    with tape:
        return w * tf.Variable(1.0), w


@case("watched too late", needs_debug=True)
def late(tape):
    x = tf.constant(2.0)
    with tape:
        y = x * x
        tape.watch(x)
        return y + 1, x


@case("outside the tape")
def reduced_afterwards(tape):
    w = tf.Variable([2.0])
    with tape:
        y = w * w
    return tf.reduce_sum(y), w


@case("outside the tape")
def computed_before(tape):
    w = tf.Variable(2.0)
    y = tf.square(w)
    with tape:
        return y, w


@case("outside the tape", needs_debug=True)
def paused(tape):
    w = tf.Variable(2.0)
    with tape:
        y = w * w
        with tape.stop_recording():
            y = tf.sin(y)
        return y * 2, w


@case("integer dtype")
def integer_source(tape):
    w = tf.Variable(2)
    with tape:
        return tf.cast(w, tf.float32) * 2, w


@case("integer dtype", needs_debug=True)
def through_integers(tape):
    w = tf.Variable(2.0)
    with tape:
        return tf.cast(tf.cast(w, tf.int32) * 2, tf.float32), w


@case("stop_gradient")
def stopped(tape):
    w = tf.Variable(2.0)
    with tape:
        return tf.stop_gradient(w * w) * tf.Variable(1.0), w


@case("stop_gradient", needs_debug=True)
def stopped_far_from_the_target(tape):
    w = tf.Variable(2.0)
    with tape:
        tf.floor(w)
        return tf.sin(tf.stop_gradient(w * w)), w


@case("assign")
def assigned(tape):
    w, total = tf.Variable(2.0), tf.Variable(0.0)
    with tape:
        total.assign_add(w)
        return total**2, w


@case("no gradient")
def rounded(tape):
    w = tf.Variable(2.0)
    with tape:
        return tf.round(w * 3), w


@case("numpy", needs_debug=True)
def through_numpy(tape):
    w = tf.Variable([2.0, 3.0])
    with tape:
        y = np.sin((w * w).numpy()).sum()
        return tf.reduce_sum(y), w


@case("numpy", needs_debug=True)
def through_a_float(tape):
    w = tf.Variable(2.0)
    with tape:
        y = float(w * w)
        return tf.sin(y), w


@case("replaced by a tensor")
def updated_with_minus(tape):
    w = tf.Variable(2.0)
    w = w - 0.1 * tf.constant(3.0)
    with tape:
        return w * w, w


@case("outside the tape", needs_debug=True)
def scaled_before(tape):
    w = tf.Variable(2.0)
    scaled = 0.1 * w
    with tape:
        return scaled * scaled, w


@case("unused", needs_debug=True)
def only_logged(tape):
    w, u = tf.Variable([2.0, 1.0]), tf.Variable([1.0, 1.0])
    with tape:
        repr(w), tf.stop_gradient(w * u)
        u.assign(w)
        u.assign([0.0, 0.0])
        return u * [5.0, 6.0], w


@case("unused")
def made_afterwards(tape):
    w = tf.Variable(2.0)
    with tape:
        return w * w, tf.sin(w)


@case("custom gradient")
def closed_over(tape):
    w = tf.Variable(2.0)
    with tape:
        y = w * w
        return tf.custom_gradient(lambda x: (x * y, lambda g: g))(tf.constant(1.0)), w


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize(("scenario", "cause", "needs_debug"), CASES)
def test_each_cause_and_no_other(scenario, cause, needs_debug, debug):
    tape = tf.GradientTape(debug=debug)
    target, source = scenario(tape)
    before = tape.explain(target, source)
    assert tape.gradient(target, source) is None
    report = tape.explain(target, source)
    assert str(report) == str(before)
    expected = {cause} if debug or not needs_debug else set()
    assert report.causes == expected, report
    assert {name for name, fix in _FIXES.items() if f"Fix: {fix}" in str(report)} == expected
    assert ("debug=True" in str(report)) == (not expected)


def test_every_cause_has_a_case():
    assert {each.values[1] for each in CASES} | set(FAULTY.values()) == set(_FIXES)


def test_connected_sources_and_raising():
    used, cut = tf.Variable(1.0, name="used"), tf.Variable(1.0, name="cut")
    with tf.GradientTape(persistent=True) as tape:
        y = used * tf.floor(cut) + tf.floor(used)
    report = tape.explain(y, {"a": used, "b": cut})
    assert report.causes == {"a": set(), "b": {"no gradient"}}
    assert re.search(r"'used:0'.* is connected.*\n.*'cut:0'.*\n.*Floor", str(report))
    assert "check_gradients" in str(tape.explain(y, used))
    assert "check_gradients" not in str(report)
    assert tape.gradient(y, used, unconnected_gradients="raise") == 1
    for method in (tape.gradient, tape.jacobian):
        with pytest.raises(ValueError, match=r"^Source 1, variable 'cut:0'.*\n.*Floor"):
            method(y, [used, cut], unconnected_gradients="raise")


@pytest.mark.parametrize("debug", [False, True])
def test_a_custom_gradient_that_returns_none(debug):
    w = tf.Variable(1.0)
    with tf.GradientTape(debug=debug) as tape:
        y = tf.custom_gradient(lambda x: (x * 2, lambda g: None))(w)
    with pytest.raises(ValueError, match="returned None"):
        tape.gradient(y, w, unconnected_gradients="raise")
    assert tape.explain(y, w).causes == ({"custom gradient"} if debug else set())


def drawn_text(tape):
    return [e.text for e in ET.fromstring(tape.to_svg()).iter() if e.tag.endswith("}text")]


needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@needs_graphviz
def test_a_picture_shows_values_gradients_and_cuts():
    name = 'a"];x[label=<b>&amp;\\N\\'
    w = tf.Variable([1.5, 2.0], name=name)
    with tf.GradientTape(debug=True) as tape:
        y = tf.reduce_sum(w * tf.stop_gradient(w))
    tape.gradient(y, w)
    expected = {
        f"{name}:0",
        "ReadVariableOp",
        "float32[2]",
        "[2.25, 4]",
        "gradient [1.5, 2]",
        "cut",
    }
    assert expected <= set(drawn_text(tape))
    assert tape._repr_mimebundle_()["image/svg+xml"] == tape.to_svg()


@needs_graphviz
@pytest.mark.parametrize("debug", [False, True])
def test_a_long_tape_is_folded_but_shows_its_cut(debug):
    w = tf.Variable(1.0)
    with tf.GradientTape(debug=debug) as tape:
        y = w * 1.0
        for step in range(2000):
            y = tf.sin(y) + tf.floor(y) if step == 1000 else tf.sin(y * 1.0)
    text = drawn_text(tape)
    assert "3943 more ops" in text and "Floor" in text and len(text) < 600


def test_without_graphviz(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with tf.GradientTape() as tape:
        tf.Variable(1.0) * 2.0
    assert "ReadVariableOp" in tape.to_dot()
    assert "Graphviz" in tape._repr_mimebundle_()["text/plain"]
    with pytest.raises(tf.errors.NotFoundError, match="install graphviz"):
        tape.to_svg()
