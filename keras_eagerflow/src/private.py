"""Every use of Keras's private names. They move between minor versions, so this file must be
checked against each new one.

Keras imports a back end while it is itself half imported. So modules are loaded at their first use.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

TESTED_VERSION = "3.16"
# One of Keras's objects, whose classes have no type annotations.
Keras: TypeAlias = Any

COMPLEX_FROM_PAIR = "_get_complex_tensor_from_tuple"  # what `polar` calls in a back end's `math`

_MODULES = {
    "backend.config": "floatx epsilon max_epochs",
    "backend.common.dtypes": "result_type standardize_dtype promote_to_float_dtype",
    "backend.common.standardization": "standardize_data_format",
    "backend.common.variables": "Variable",
    "backend.common.name_scope": "name_scope",
    "backend.common.keras_tensor": "KerasTensor",
    "backend.common.stateless_scope": "StatelessScope in_stateless_scope",
    "backend.common.symbolic_scope": "SymbolicScope",
    "backend.common.backend_utils": "compute_conv_transpose_output_shape standardize_argnums "
    "vectorize_impl",
    "random.seed_generator": "SeedGenerator draw_seed make_default_seed",
    "tree": "flatten map_structure pack_sequence_as is_nested",
    "callbacks": "CallbackList",
    "trainers.trainer": "BaseTrainer",
    "trainers.epoch_iterator": "EpochIterator",
    "trainers.data_adapters.data_adapter": "DataAdapter",
    "trainers.data_adapters.array_slicing": "train_validation_split",
    "trainers.data_adapters.data_adapter_utils": "class_weight_to_sample_weights "
    "unpack_x_y_sample_weight",
    "utils.python_utils": "pythonify_logs",
    "optimizers.base_optimizer": "BaseOptimizer",
    "optimizers.optimizer": "BackendOptimizer",
    "optimizers.loss_scale_optimizer": "LossScaleOptimizer",
    "metrics.metric": "Metric",
    "layers.core.input_layer": "InputLayer",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}


def _module(name: str) -> Keras:
    return importlib.import_module(f"keras.src.{name}")


def __getattr__(name: str) -> Keras:
    if name not in _HOMES:
        raise AttributeError(name)
    value = globals()[name] = getattr(_module(_HOMES[name]), name)
    return value


def set_up() -> None:
    version = importlib.metadata.version("keras")
    if not version.startswith(f"{TESTED_VERSION}."):
        warnings.warn(
            f"eagerflow's back end is tested with Keras {TESTED_VERSION}, and uses its private "
            f"names, but this is Keras {version}. If it fails, run: pip install "
            f'"keras~={TESTED_VERSION}.0"',
            stacklevel=1,
        )
    # As on TensorFlow, float64 stays float64. Keras allows that only to its own back ends.
    config = _module("backend.config")
    config._X64_BACKENDS |= {"eagerflow"}
    config.set_x64_mode(os.environ.get("KERAS_X64_MODE") or "explicit_x64")


def log_through_tensorboardx() -> None:
    """The TensorBoard callback would take eagerflow for TensorFlow, and ask it for protocols."""
    _module("callbacks.tensorboard").tensorflow = SimpleNamespace(available=False)


def tf_keras() -> Keras:
    """`keras`, with the names of Keras 2 that TensorFlow adds."""
    return importlib.import_module("keras._tf_keras.keras")


# Variables


class VariableHooks:
    """Gives the private hooks of Keras's `Variable` public names.

    `master` is Keras's `_value`: the plain variable that holds the data, or None until it is made.
    """

    _value: Keras
    _maybe_autocast: Callable[[Keras], Keras]
    make_master: Callable[[Keras], Keras]
    converted: Callable[[Keras, str | None], Keras]
    _dtype: str

    @property
    def master(self) -> Keras:
        return vars(self).get("_value")

    @property
    def current(self: Keras) -> Keras:
        """The master, unless a scope casts or replaces it."""
        return self.value

    @property
    def stored_dtype(self) -> str:
        return self._dtype

    def autocast(self, value: Keras) -> Keras:
        return self._maybe_autocast(value)

    def _initialize(self, value: Keras) -> None:
        self._value = self.make_master(value)

    def _direct_assign(self, value: Keras) -> None:
        self._value.assign(value)

    def _convert_to_tensor(self, value: Keras, dtype: str | None = None) -> Keras:
        return self.converted(value, dtype)


def let_tensors_keep_masks(tensor_class: type, attribute: property) -> None:
    """Gives tensors the attribute for a mask. Keras's fallback is a table for one thread only."""
    tensor_class._keras_mask = attribute  # type: ignore[attr-defined]


# Layers and metrics


def is_builtin(cls: type, *names: str) -> bool:
    """Whether it is Keras's own layer of one of these names, and not a subclass."""
    return cls.__module__.startswith("keras.src.layers.") and cls.__name__ in names


def own_state(layer: Keras) -> dict[str, object]:
    """The variables and layers that a layer holds directly, in the order in which it got them."""
    input_layer = __getattr__("InputLayer")  # a Sequential gets one when it is built
    return {
        "trainable": list(layer._trainable_variables),
        "non_trainable": list(layer._non_trainable_variables),
        "seeds": [generator.state for generator in layer._seed_generators],
        "layers": [each for each in layer._layers if not isinstance(each, input_layer)],
    }


# The trainer


class TrainerHooks:
    """What a trainer overrides of `BaseTrainer`'s private methods."""

    def _resolve_auto_jit_compile(self) -> bool:
        """`function` then decides for itself when compiling pays."""
        return False


def loss_tracker(model: Keras) -> Keras:
    return model._loss_tracker


def compiled_metrics(model: Keras) -> Keras:
    return model._compile_metrics


def loss_of(model: Keras, *data_and_prediction: object, training: bool) -> Keras:
    return model._compute_loss(*data_and_prediction, training=training)


def takes_training(model: Keras) -> bool:
    return model._call_has_training_arg


def require_compiled(model: Keras, method: str) -> None:
    model._assert_compile_called(method)


def resumed_epoch(model: Keras) -> int | None:
    """The epoch to resume from, if the callback `BackupAndRestore` has found a backup."""
    return model._initial_epoch


def validates_after(model: Keras, epoch: int, frequency: int | list[int]) -> bool:
    return model._should_eval(epoch, frequency)


def final_logs(model: Keras, logs: Mapping[str, object]) -> dict[str, object]:
    return dict(model._get_metrics_result_or_logs(logs))


def in_order(model: Keras, logs: Mapping[str, object]) -> object:
    return model._flatten_metrics_in_order(logs)


# Optimizers

# For each of Keras's classes: its lists of slots, by the names that our rules have for them.
_ADAM = {"m": "_momentums", "v": "_velocities", "vhat": "_velocity_hats"}
_SLOTS = {
    "SGD": {"velocity": "momentums"},
    "Adam": _ADAM,
    "Nadam": _ADAM,
    "Adamax": {"m": "_m", "v": "_u"},
    "RMSprop": {"ms": "_velocities", "mom": "_momentums", "mg": "_average_gradients"},
    "Adagrad": {"accumulator": "_accumulators"},
    "Adadelta": {"accum": "_accumulated_grads", "accum_update": "_accumulated_delta_vars"},
    "Ftrl": {"accumulator": "_accumulators", "linear": "_linears"},
    "Lion": {"m": "_momentums"},
}
_SHARED_SLOTS = {
    "moving average": "_model_variables_moving_average",
    "accumulated gradient": "_accumulated_gradients",
}
# A subclass that overrides one of these wants another step than the fused one.
_STEP_METHODS = """update_step assign assign_add assign_sub _backend_apply_gradients
    _backend_update_step _clip_gradients _clip_by_norm _apply_weight_decay _filter_empty_gradients
    _update_model_variables_moving_average _overwrite_variable_with_gradient""".split()


def builtin_rule_of(optimizer: Keras) -> str | None:
    """The name of the optimizer's built-in class, if it has a fused rule and an unchanged step."""
    for name in _SLOTS:
        builtin = getattr(_module(f"optimizers.{name.lower()}"), name)
        if isinstance(optimizer, builtin):
            own = [getattr(getattr(optimizer, each), "__func__", None) for each in _STEP_METHODS]
            return name if own == [getattr(builtin, each) for each in _STEP_METHODS] else None
    return None


def slots_of(optimizer: Keras, rule: str) -> list[tuple[Keras, dict[str, Keras]]]:
    """Each trained variable, with its slots."""
    lists = {
        name: getattr(optimizer, x, None) for name, x in (_SLOTS[rule] | _SHARED_SLOTS).items()
    }
    return [
        (variable, {name: slots[i] for name, slots in lists.items() if slots})
        for i, variable in enumerate(optimizer._trainable_variables)
    ]


def step_count(optimizer: Keras) -> Keras:
    return optimizer._iterations


def momentum_product(nadam: Keras) -> Keras:
    return nadam._u_product


def decays(optimizer: Keras, variable: Keras) -> bool:
    return optimizer._use_weight_decay(variable)


def trained_by(optimizer: Keras) -> Sequence[Keras]:
    return optimizer._trainable_variables


def take_over_optimizers(
    key_of: Callable[[Keras], int],
    apply: Callable[[Keras, Sequence[Keras], Iterable[Keras] | None], None],
    apply_scaled: Callable[[Keras, Sequence[Keras], Sequence[Keras] | None], bool],
) -> None:
    """Patches Keras's optimizers to call these functions, since it has no hook for a back end.

    If `apply_scaled` returns False, Keras's own step for a scaled loss runs instead.
    """
    base, scaling = __getattr__("BackendOptimizer"), __getattr__("LossScaleOptimizer")
    base._var_key, base.apply = lambda self, variable: key_of(variable), apply
    as_written = scaling._common_apply

    def common_apply(
        self: Keras, grads: Sequence[Keras], trainable_variables: Keras = None
    ) -> None:
        if not apply_scaled(self, grads, trainable_variables):
            as_written(self, grads, trainable_variables)

    scaling._common_apply = common_apply
