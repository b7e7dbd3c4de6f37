import gc
import json
import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import eagerflow as tf
from eagerflow.keras import layers
from eagerflow.train import Checkpoint, CheckpointManager, graph
from tests.helpers import assert_close, assert_equal, peak_bytes, run_python
from tests.train.runs import Run

FIXTURES = Path(__file__).with_name("fixtures")


def assert_identical(first, second):
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]


@pytest.mark.parametrize("seed", [3, None])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, seed):
    run = Run(seed).steps(5)
    path = run.checkpoint.save(tmp_path / "run")
    expected = [x.tobytes().hex() for x in run.steps(7).state()]
    source = f"""
        from tests.train.runs import Run, tf
        run = Run({seed})
        run.checkpoint.restore({path!r})
        again = run.checkpoint.save({path!r} + "-again")  # before anything is built
        run = Run({seed})
        status = run.checkpoint.restore(again)
        print(*[x.tobytes().hex() for x in run.steps(7).state()])
        status.assert_consumed()
    """
    assert run_python(source).split() == expected


def test_version_1_opens_whole():
    run = Run()
    status = run.checkpoint.restore(FIXTURES / "version-1")
    expected = json.loads((FIXTURES / "version-1.json").read_text())
    assert int(run.optimizer.iterations) == 5
    for actual, values in zip(run.steps(1).state(), expected, strict=True):
        assert_close(actual, values, 1e-4)
    status.assert_consumed()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "bfloat16", "complex64", "complex128"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_every_dtype_and_odd_names(tmp_path, dtype, shape):
    value = tf.cast(tf.fill(shape, 3), dtype)
    saved = {"a/b": tf.Variable(value), "a": {"b": tf.Variable(tf.zeros_like(value))}}
    path = Checkpoint(x=saved).write(tmp_path / "c")
    fresh = {"a/b": tf.Variable(tf.zeros_like(value)), "a": {"b": tf.Variable(value)}}
    Checkpoint(x=fresh).restore(path).assert_consumed()
    assert_identical(
        [fresh["a/b"].numpy(), fresh["a"]["b"].numpy()],
        [value.numpy(), tf.zeros_like(value).numpy()],
    )
    assert "x/a%2Fb" in safetensors.numpy.load_file(f"{path}.safetensors")


class Growing(tf.Module):
    def __init__(self):
        super().__init__()
        self.weights = []

    def __call__(self, start):
        if not self.weights:
            self.weights.append(tf.Variable(start))
            self.bias = tf.Variable(2 * start)
        return self.weights[0] * 10 + self.bias


def test_objects_built_later_and_shared_ones(tmp_path):
    module = Growing()
    module(1.0)
    path = Checkpoint(a=module, b=module, more=tf.Variable(5.0)).write(tmp_path / "c")
    fresh = Growing()
    Checkpoint(b=fresh).restore(path).expect_partial()
    gc.collect()
    assert fresh(0.0) == 12 and type(fresh.weights[0]) is tf.Variable
    checkpoint = Checkpoint(a=Growing())
    status = checkpoint.restore(path)
    with pytest.raises(AssertionError, match="more"):
        status.assert_existing_objects_matched().assert_consumed()
    checkpoint.more = tf.Variable(0.0)
    assert checkpoint.more == 5 and checkpoint.a(0.0) == 12
    status.assert_consumed()


def test_a_waiting_restore_changes_no_class(tmp_path):
    saved = Growing()
    saved(1.0)
    path = Checkpoint(module=saved).write(tmp_path / "c")
    fresh = Growing()
    checkpoint = Checkpoint(module=fresh)
    checkpoint.restore(path)
    bystander = tf.Variable(1.0)
    assert (type(fresh), type(checkpoint), type(bystander)) == (Growing, Checkpoint, tf.Variable)
    assert fresh(0.0) == 12


def test_names_that_do_not_match_are_reported(tmp_path):
    path = Checkpoint(a=tf.Variable(1.0), b=tf.Variable(2.0)).write(tmp_path / "c")
    checkpoint = Checkpoint(a=tf.Variable(0.0), c=tf.Variable(0.0))
    with pytest.warns(UserWarning, match=r"no values for \['c'\]"):
        checkpoint.restore(path)
    with pytest.warns(UserWarning, match=r"never restored to anything: \['b'\]"):
        del checkpoint
        gc.collect()
    with pytest.raises(ValueError, match=r"it holds \['a', 'b'\]"):
        Checkpoint(z=tf.Variable(0.0)).restore(path)


def test_a_nested_checkpoint_stands_for_a_module(tmp_path):
    module, v = tf.Module(), tf.Variable(0.0)
    module.b = tf.Variable(3.0)
    nested = Checkpoint(net=Checkpoint(b=v))
    nested.restore(Checkpoint(net=module).write(tmp_path / "a")).assert_consumed()
    assert v == 3
    v.assign(4.0)
    Checkpoint(net=module).restore(nested.write(tmp_path / "b")).assert_consumed()
    assert module.b == 4


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_a_first_use_in_the_gradient_checker_keeps_the_saved_value(tmp_path, is_made_inside):
    path, weights = Checkpoint(w=[tf.Variable(5.0)]).write(tmp_path / "c"), []
    checkpoint = Checkpoint(w=weights)
    checkpoint.restore(path)
    if not is_made_inside:
        weights.append(tf.Variable(0.0))

    def scaled(x):
        if not weights:
            weights.append(tf.Variable(0.0))
        return x * weights[0]

    assert tf.test.check_gradients(scaled, (2.0,))
    assert weights[0] == 5


class Block(layers.Layer):
    def build(self, shape):
        self.parts = [layers.Dense(2), layers.Dropout(0.5)]

    def call(self, x):
        return self.parts[1](self.parts[0](x))


def test_restoring_an_unbuilt_model_takes_linear_work(tmp_path, monkeypatch):
    def visits(depth):
        first, second = (tf.keras.Sequential([Block() for _ in range(depth)]) for _ in range(2))
        first(tf.ones([1, 2]))
        status = Checkpoint(second).restore(Checkpoint(first).write(tmp_path / "c"))
        visited.clear()
        second(tf.ones([1, 2]))
        count = len(visited)
        status.assert_consumed()
        assert_identical(first.get_weights(), second.get_weights())
        return count

    visited, children = [], graph._children
    monkeypatch.setattr(graph, "_children", lambda x: visited.append(1) or children(x))
    assert visits(40) <= 4.2 * visits(10)


def test_an_optimizer_that_is_attached_later_keeps_its_slots(tmp_path):
    def run():
        model, optimizer = scalar_model(1.0), tf.optimizers.SGD(1.0, momentum=0.5)
        return model, optimizer, Checkpoint(model=model, optimizer=optimizer)

    def step(model, optimizer):
        model(tf.ones([1, 1]))
        optimizer.apply([tf.ones([1, 1])], model.weights)
        return model.weights[0].numpy()

    model, optimizer, checkpoint = run()
    assert step(model, optimizer) == 0
    path = checkpoint.write(tmp_path / "c")
    model, optimizer, checkpoint = run()
    status = checkpoint.restore(path)
    model.helpers = [optimizer, layers.ReLU()]
    assert step(model, optimizer) == -1.5
    status.assert_consumed()


def test_a_restore_holds_one_more_copy(tmp_path):
    checkpoint = Checkpoint(v=[tf.Variable(tf.ones([1_000_000])) for _ in range(2)])
    path = checkpoint.write(tmp_path / "c")
    assert peak_bytes(lambda: checkpoint.restore(path)) < 1.1 * 8e6


def test_weights(tmp_path):
    def model(*units):
        return tf.keras.Sequential([layers.Dense(each) for each in units])

    x, first, path = tf.ones([1, 2]), model(3, 1), tmp_path / "m.weights.h5"
    expected = first(x)
    first.save_weights(path)
    (unbuilt := model(3, 1)).load_weights(path)
    assert_equal(unbuilt(x), expected)
    for other in (model(3, 2), model(3), model(3, 1, 1)):
        before = other(x)
        with pytest.raises(ValueError, match="does not fit"):
            other.load_weights(path)
        assert_equal(other(x), before)
        with pytest.warns(UserWarning, match="does not fit"):
            other.load_weights(path, skip_mismatch=True)
        assert_equal(other.weights[0], first.weights[0])
    rooted = model(3, 1)
    Checkpoint(rooted).restore(path)
    assert_equal(rooted(x), expected)


def scalar_model(*values, stack=()):
    dense = [layers.Dense(1, None, False, tf.constant_initializer(v)) for v in values]
    return tf.keras.Sequential([*stack, *dense])


def saved(path, *values):
    model = scalar_model(*values)
    model(tf.ones([1, 1]))
    model.save_weights(path)
    return Checkpoint(model=model).write(path)


def test_the_later_of_two_waiting_restores_wins(tmp_path):
    model = scalar_model(0.0, stack=[layers.ReLU()])
    checkpoint = Checkpoint(model=model)
    for _ in range(2):
        checkpoint.restore(saved(tmp_path / "a", 1.0))
    model.load_weights(saved(tmp_path / "b.data-01", 2.0))
    assert model(tf.ones([1, 1])) == 2


def test_a_variable_that_is_in_use_is_not_overwritten(tmp_path):
    path = Checkpoint(d={"w": tf.Variable(5.0)}).write(tmp_path / "a")
    w, checkpoint = tf.Variable(0.0), Checkpoint(d={})
    checkpoint.restore(path)
    checkpoint.d["w"] = w.assign(100.0)
    with pytest.warns(UserWarning, match="in use before"):
        checkpoint.write(tmp_path / "b")
    assert w == 100
    with pytest.warns(UserWarning, match="never restored"):
        del checkpoint
        gc.collect()


def test_late_misses_are_reported_once(tmp_path):
    path, longer = saved(tmp_path / "a", 3.0), scalar_model(0.0, 2.0)
    longer.load_weights(path)
    with pytest.warns(UserWarning, match="dense.1/kernel"):
        assert longer(tf.ones([1, 1])) == 6
    (wider := scalar_model(0.0)).load_weights(path)
    with pytest.raises(ValueError, match="does not fit"):
        wider(tf.ones([1, 2]))
    Checkpoint(v=tf.Variable(1.0)).write(tmp_path / "b")


def test_a_save_keeps_all_that_a_model_holds_or_waits_for(tmp_path):
    class Late(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.optimizers, self.batches = (tf.optimizers.SGD(),), iter(tf.data.Dataset.range(3))

        def build(self, shape):
            self.inner = layers.LSTM(1)

        def call(self, x):
            return self.inner(x)

    first, x = Late(), tf.ones([1, 2, 1])
    expected, _ = first(x), next(first.batches)
    first.optimizers[0].iterations.assign(7)
    path = Checkpoint(first).write(tmp_path / "a")
    for model in (Late(), Late()):
        Checkpoint(model).restore(path)
        path = Checkpoint(model).write(path + "a")
        assert (model(x), next(model.batches), model.optimizers[0].iterations) == (expected, 1, 7)


def test_loading_weights_does_not_rewind_random_numbers(tmp_path):
    tf.random.set_seed(0)
    checkpoint = Checkpoint(v=tf.Variable(1.0))
    path, first = checkpoint.write(tmp_path / "a"), tf.random.normal([])
    checkpoint.restore(path)
    assert tf.random.normal([]) != first


def test_any_damage_is_found_and_changes_nothing(tmp_path):
    variables = [tf.Variable([1.0, 2.0]), tf.Variable([3, 4])]
    checkpoint, file = Checkpoint(v=variables), tmp_path / "c.safetensors"
    whole = Path(f"{checkpoint.write(tmp_path / 'c')}.safetensors").read_bytes()
    variables[0].assign([0.0, 0.0])
    for length in range(0, len(whole), 7):
        file.write_bytes(whole[:length])
        with pytest.raises(tf.errors.DataLossError, match="truncated"):
            checkpoint.restore(file)
    for place in range(len(whole)):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        with pytest.raises(
            (tf.errors.OpError, ValueError), match=r"damaged|trunc|Upgr|plain|dtypes"
        ):
            checkpoint.restore(file)
    file.write_bytes(whole.replace(b'format":"1"', b'format":"2"'))
    with pytest.raises(tf.errors.UnimplementedError, match="version 2"):
        checkpoint.restore(file)
    file.write_bytes(whole)
    for other in (tf.Variable([3, 4, 5]), tf.Variable([3.0, 4.0])):
        with pytest.raises(ValueError, match=r"'v/1' is int32\[2\] there"):
            Checkpoint(v=[variables[0], other]).restore(file)
    assert_equal(variables[0], [0, 0])


def test_damage_is_found_with_bounded_memory(tmp_path):
    checkpoint = Checkpoint(v=[tf.Variable(tf.ones([1 << 18])) for _ in range(20)])
    file = Path(f"{checkpoint.write(tmp_path / 'c')}.safetensors")

    def refused():
        with pytest.raises(tf.errors.DataLossError):
            checkpoint.restore(file)

    for content in (file.read_bytes()[:-1] + b"x", (1 << 60).to_bytes(8, "little") + b"{}"):
        file.write_bytes(content)
        assert peak_bytes(refused) < 4e6


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's /proc")
def test_load_tensors_holds_one_copy(tmp_path):
    """The peak of the whole process, because the pages of a mapped file count too."""
    safetensors.numpy.save_file({"w": np.ones(10_000_000, np.float32)}, tmp_path / "plain")
    source = f"""
        import eagerflow as tf

        def peak():
            with open("/proc/self/status") as status:
                return next(1024 * int(line.split()[1]) for line in status if "VmHWM" in line)

        tf.ones([])  # the first tensor looks for devices
        before = peak()
        tensors = tf.train.load_tensors({str(tmp_path / "plain")!r})
        print(peak() - before)
    """
    assert 30e6 < int(run_python(source)) < 50e6


def test_other_formats(tmp_path):
    safetensors.numpy.save_file({"w": np.arange(3, dtype=np.float16)}, tmp_path / "plain")
    assert_equal(tf.train.load_tensors(tmp_path / "plain")["w"], [0, 1, 2])
    assert tf.train.list_variables(tmp_path / "plain") == [("w", [3])]
    with pytest.raises(ValueError, match="load_tensors"):
        Checkpoint().restore(tmp_path / "plain")
    for name in ("checkpoint", "ckpt-1.index", "ckpt-1.data-00000-of-00001", "keras.weights.h5"):
        (tmp_path / name).write_bytes(b"\x89HDF\r\n\x1a\n" if "h5" in name else b"something else")
    for name in ("", "checkpoint", "ckpt-1", "ckpt-1.index", "keras.weights.h5"):
        with pytest.raises(tf.errors.UnimplementedError, match="To convert"):
            Checkpoint().restore(tmp_path / name)
    with pytest.raises(tf.errors.UnimplementedError, match="To convert"):
        tf.train.latest_checkpoint(tmp_path)
    with pytest.raises(tf.errors.NotFoundError):
        Checkpoint().restore(tmp_path / "absent")


def test_the_manager(tmp_path):
    def start():
        step = tf.Variable(0)
        manager = CheckpointManager(
            Checkpoint(step=step), tmp_path / "d", 2, step_counter=step, checkpoint_interval=2
        )
        return step, manager, manager.restore_or_initialize()

    step, manager, restored = start()
    assert restored is None
    assert [(step.assign_add(1), bool(manager.save()))[1] for _ in range(5)] == [1, 0, 1, 0, 1]
    step, manager, restored = start()
    assert (step, restored) == (5, str(tmp_path / "d" / "ckpt-3"))
    step.assign_add(2)
    assert manager.save() == tf.train.latest_checkpoint(tmp_path / "d")
    files = sorted((tmp_path / "d").iterdir())
    assert [x.name for x in files] == [
        "checkpoints.json",
        "ckpt-3.safetensors",
        "ckpt-4.safetensors",
    ]
    assert len({stat.S_IMODE(x.stat().st_mode) for x in files}) == 1
    assert tf.train.load_variable(tmp_path / "d", "step") == 7


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    source = f"""
        import resource, signal, eagerflow as tf
        v = tf.Variable(tf.ones([10000]))
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(v=v), {str(tmp_path)!r}, 1)
        manager.save(1)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        for number in (1, 2):
            v.assign(v * 2)
            try:
                manager.save(number)
            except OSError:
                print(int(manager.checkpoint.save_counter))
    """
    assert run_python(source).split() == ["1", "1"]
    assert sorted(os.listdir(tmp_path)) == ["checkpoints.json", "ckpt-1.safetensors"]
    assert tf.train.load_variable(tmp_path, "v").max() == 1


KILLS = """
    import os, random, signal, time, eagerflow as tf
    step, values = tf.Variable(0), tf.Variable(tf.zeros([200_000], tf.int32))
    checkpoint, rng, drafts = tf.train.Checkpoint(step=step, values=values), random.Random(0), 0
    tf.train.CheckpointManager(checkpoint, folder, 1).save()
    for kill in range(100):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            manager = tf.train.CheckpointManager(checkpoint, folder, 1)
            while True:
                values.assign(tf.fill(values.shape, step.assign_add(1)))
                manager.save([None, 7, 1000 * kill + int(step)][kill % 3])  # 7 is overwritten
                os.write(writing, int(step).to_bytes(4))
        os.close(writing)
        time.sleep(rng.uniform(0, 0.04))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        finished = max(int(step), int.from_bytes(os.read(reading, 1 << 16)[-4:]))
        os.close(reading)
        drafts += any(name.startswith(".") for name in os.listdir(folder))
        checkpoint.restore(tf.train.latest_checkpoint(folder)).assert_consumed()
        assert int(step) >= finished and (values.numpy() == int(step)).all()
    tf.train.CheckpointManager(checkpoint, folder, 1).save()
    print(drafts, len(os.listdir(folder)) - 2)  # beside the list and the last checkpoint
"""


def test_a_hundred_kills_never_lose_the_last_checkpoint(tmp_path):
    interrupted, left_over = map(
        int, run_python(f"\n    folder = {str(tmp_path)!r}{KILLS}").split()
    )
    assert interrupted > 20 and left_over == 0
