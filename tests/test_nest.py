import collections
import gc
import weakref

import pytest

import eagerflow as tf

Point = collections.namedtuple("Point", "x y")


def test_flatten_and_pack():
    structure = {"b": [1, (2, Point(3, 4))], "a": collections.OrderedDict(z=5, y="text")}
    assert tf.nest.flatten(structure) == ["text", 5, 1, 2, 3, 4]
    packed = tf.nest.pack_sequence_as(structure, range(6))
    assert packed == {"b": [2, (3, Point(4, 5))], "a": {"z": 1, "y": 0}}
    assert list(packed) == ["b", "a"] and type(packed["b"][1][1]) is Point
    with pytest.raises(ValueError, match="6 leaves"):
        tf.nest.pack_sequence_as(structure, [1])


def test_map_structure_checks_the_structures():
    assert tf.nest.map_structure(max, [1, {"a": 5}], (3, {"a": 2}), check_types=False) == [
        3,
        {"a": 5},
    ]
    for error, other in [(TypeError, (1, 2)), (ValueError, [1]), (ValueError, [1, [2]])]:
        with pytest.raises(error):
            tf.nest.map_structure(max, [1, 2], other)


def test_composites_expand_on_request():
    slices = tf.IndexedSlices([1.0], [0], [3])
    assert tf.nest.flatten([slices]) == [slices]
    copied = tf.nest.map_structure(tf.identity, slices, expand_composites=True)
    assert tf.convert_to_tensor(copied).numpy().tolist() == [1, 0, 0]


@pytest.mark.parametrize("use", [tf.nest.flatten, tf.constant])
def test_classes_that_a_loop_makes_do_not_pile_up(use):
    classes = weakref.WeakSet()
    for _ in range(600):
        classes.add(row := type("Row", (tuple,), {}))
        use(row([1]))
    gc.collect()
    assert len(classes) < 300
