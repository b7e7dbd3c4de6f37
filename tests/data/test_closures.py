import eagerflow as tf


def test_a_loop_variable_means_what_it_did_at_the_call():
    numbers, calls = tf.data.Dataset.range(6), 0

    def counted(x):
        nonlocal calls
        calls += 1
        return x

    parts = [numbers.filter(lambda x: x % 3 == c).map(counted) for c in range(3)]  # noqa: B023
    assert [list(map(int, part)) for part in parts] == [[0, 3], [1, 4], [2, 5]]
    assert calls == 6
