"""`fit`, `evaluate` and `predict`, whose steps run under `function`. Keras documents each."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np

import eagerflow as tf
from eagerflow.core.tensor import Tensor
from eagerflow.nest import Structure
from keras_eagerflow.src import batches, optimizer, private
from keras_eagerflow.src.ops.conversion import convert_to_numpy, convert_to_tensor, is_tensor
from keras_eagerflow.src.private import Keras

optimizer.install()
if "keras_eagerflow.as_tensorflow" in sys.modules:
    private.log_through_tensorboardx()

Logs: TypeAlias = Mapping[str, Structure]
Step: TypeAlias = Callable[[Structure], Structure]


def _as_tensors(batch: Structure) -> Structure:
    if type(batch) is tuple:  # the usual case: map_structure would take as long as a small step
        return tuple(map(_as_tensors, batch))
    if type(batch) is np.ndarray or type(batch) is Tensor:
        return convert_to_tensor(batch)
    return private.map_structure(lambda x: x if x is None else convert_to_tensor(x), batch)


def _as_arrays(results: Structure) -> Structure:
    return private.map_structure(lambda x: convert_to_numpy(x) if is_tensor(x) else x, results)


def _joined(*parts: Structure) -> np.ndarray | None:
    return None if parts[0] is None else np.concatenate(parts)


class Trainer(private.TrainerHooks, private.BaseTrainer):
    def __init__(self) -> None:
        super().__init__()
        self.train_function: Step | None = None
        self.test_function: Step | None = None
        self.predict_function: Step | None = None

    def _predicted(self, x: Structure, training: bool) -> Structure:
        return self(x, training=training) if private.takes_training(self) else self(x)

    def _tracked_loss(
        self, data: Structure, training: bool
    ) -> tuple[Tensor, tuple[Structure, ...]]:
        """A batch's loss, which it adds to the running mean, and `compute_metrics`' arguments."""
        x, y, sample_weight = private.unpack_x_y_sample_weight(data)
        arguments = x, y, self._predicted(x, training), sample_weight
        loss = private.loss_of(self, *arguments, training=training)
        first = next(each for each in private.flatten(x) if each is not None)
        private.loss_tracker(self).update_state(loss, sample_weight=first.shape[0])
        return loss, arguments

    def train_step(self, data: Structure) -> Logs:
        with tf.GradientTape() as tape:
            loss, (x, y, y_pred, sample_weight) = self._tracked_loss(data, training=True)
            if self.optimizer is not None:
                loss = self.optimizer.scale_loss(loss)
        if weights := self.trainable_weights:
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        else:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def test_step(self, data: Structure) -> Logs:
        _, (x, y, y_pred, sample_weight) = self._tracked_loss(data, training=False)
        return self.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def predict_step(self, data: Structure) -> Structure:
        return self._predicted(private.unpack_x_y_sample_weight(data)[0], training=False)

    def _as_function(self, step: Step) -> Step:
        return step if self.run_eagerly else tf.function(step, jit_compile=self.jit_compile)

    def make_train_function(self, force: bool = False) -> Step:
        if self.train_function is None or force:
            self.train_function = self._as_function(self.train_step)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Step:
        if self.test_function is None or force:
            self.test_function = self._as_function(self.test_step)
        return self.test_function

    def make_predict_function(self, force: bool = False) -> Step:
        if self.predict_function is None or force:
            self.predict_function = self._as_function(self.predict_step)
        return self.predict_function

    def _callback_list(self, callbacks: Keras, verbose: int | str, **details: object) -> Keras:
        if isinstance(callbacks, private.CallbackList):
            return callbacks
        return private.CallbackList(
            callbacks, add_progbar=verbose != 0, verbose=verbose, model=self, **details
        )

    def _one_pass(
        self, epochs: Keras, callbacks: Keras, mode: str, stop: str
    ) -> dict[str, Structure]:
        """Trains or tests on each batch, until the attribute `stop` is set."""
        on_begin, on_end = [getattr(callbacks, f"on_{mode}_batch_{x}") for x in ("begin", "end")]
        make_step, logs = getattr(self, f"make_{mode}_function"), {}
        self.reset_metrics()
        for first, last, group in epochs:
            on_begin(first)
            for batch in group:
                logs = make_step()(_as_tensors(batch))  # a callback may have compiled again
            on_end(last, logs)
            if getattr(self, stop):
                break
        return private.pythonify_logs(private.final_logs(self, logs))

    def _validator(
        self, data: Structure, batch_size: int | None, steps: int | None
    ) -> Callable[[Keras], Logs]:
        """A function from callbacks to the logs of `evaluate`, which a model may override."""
        x, y, sample_weight = private.unpack_x_y_sample_weight(data)
        epochs = None
        if isinstance(x, Iterator):  # each new EpochIterator would use up some of its batches
            epochs = batches.epochs_of(
                x,
                y,
                sample_weight,
                batch_size=batch_size,
                steps_per_epoch=steps,
                steps_per_execution=self.steps_per_execution,
            )

        def validate(callbacks: Keras) -> Logs:
            with nullcontext() if epochs is None else batches.reusing(epochs, x):
                return self.evaluate(
                    x=x,
                    y=y,
                    sample_weight=sample_weight,
                    batch_size=batch_size,
                    steps=steps,
                    callbacks=callbacks,
                    return_dict=True,
                )

        return validate

    def fit(
        self,
        x: Structure = None,
        y: Structure = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Sequence[Keras] | None = None,
        validation_split: float = 0.0,
        validation_data: Structure = None,
        shuffle: bool | str = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Structure = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
    ) -> Keras:
        private.require_compiled(self, "fit")
        if (most := private.max_epochs()) and epochs > most:
            warnings.warn(f"keras.config limits the epochs to {most}.", stacklevel=2)
            epochs = most
        if validation_split and validation_data is None:
            arrays = batches.on_host((x, y, sample_weight))
            (x, y, sample_weight), validation_data = private.train_validation_split(
                arrays, validation_split
            )
        training = batches.epochs_of(
            x,
            y,
            sample_weight,
            class_weight,
            batch_size=batch_size,
            steps_per_epoch=steps_per_epoch,
            shuffle=shuffle,
            steps_per_execution=self.steps_per_execution,
        )
        validate = None
        if validation_data is not None:
            size = validation_batch_size or batch_size
            validate = self._validator(validation_data, size, validation_steps)
        listed = self._callback_list(
            callbacks, verbose, add_history=True, epochs=epochs, steps=training.num_batches
        )
        self.stop_training, logs = False, {}
        listed.on_train_begin()
        for epoch in range(private.resumed_epoch(self) or initial_epoch, epochs):
            listed.on_epoch_begin(epoch)
            logs = self._one_pass(training, listed, "train", "stop_training")
            if validate is not None and private.validates_after(self, epoch, validation_freq):
                logs |= {f"val_{name}": value for name, value in validate(listed).items()}
            listed.on_epoch_end(epoch, logs)
            if self.stop_training:
                break
        if epochs > 0 and isinstance(self.optimizer, private.BaseOptimizer):
            self.optimizer.finalize_variable_values(self.trainable_weights)
        listed.on_train_end(logs)
        return self.history

    def evaluate(
        self,
        x: Structure = None,
        y: Structure = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Structure = None,
        steps: int | None = None,
        callbacks: Sequence[Keras] | None = None,
        return_dict: bool = False,
    ) -> Structure:
        private.require_compiled(self, "evaluate")
        epoch = batches.epochs_of(
            x,
            y,
            sample_weight,
            batch_size=batch_size,
            steps_per_epoch=steps,
            steps_per_execution=self.steps_per_execution,
        )
        listed = self._callback_list(callbacks, verbose, epochs=1, steps=epoch.num_batches)
        self.stop_evaluating = False
        listed.on_test_begin()
        logs = self._one_pass(epoch, listed, "test", "stop_evaluating")
        listed.on_test_end(logs)
        return logs if return_dict else private.in_order(self, logs)

    def predict(
        self,
        x: Structure,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Sequence[Keras] | None = None,
    ) -> Structure:
        epoch = batches.epochs_of(x, batch_size=batch_size, steps_per_epoch=steps)
        listed = self._callback_list(callbacks, verbose, epochs=1, steps=epoch.num_batches)
        self.stop_predicting, results = False, []
        listed.on_predict_begin()
        for first, last, (batch,) in epoch:
            listed.on_predict_batch_begin(first)
            results.append(_as_arrays(self.make_predict_function()(_as_tensors(batch))))
            listed.on_predict_batch_end(last, {"outputs": results[-1]})
            if self.stop_predicting:
                break
        listed.on_predict_end()
        if not results:
            raise ValueError("predict got no data.")
        return private.map_structure(_joined, *results)

    def _on_batch(self, step: Step, batch: Structure, return_dict: bool) -> Structure:
        self.reset_metrics()
        logs = _as_arrays(step(_as_tensors(batch)))
        return logs if return_dict else private.in_order(self, logs)

    def train_on_batch(
        self,
        x: Structure,
        y: Structure = None,
        sample_weight: Structure = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Structure:
        private.require_compiled(self, "train_on_batch")
        batch = x, y, sample_weight
        if class_weight is not None:
            batch = batches.weighted_by_class(batch, class_weight)
        return self._on_batch(self.make_train_function(), batch, return_dict)

    def test_on_batch(
        self,
        x: Structure,
        y: Structure = None,
        sample_weight: Structure = None,
        return_dict: bool = False,
    ) -> Structure:
        private.require_compiled(self, "test_on_batch")
        return self._on_batch(self.make_test_function(), (x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Structure) -> Structure:
        return _as_arrays(self.make_predict_function()(_as_tensors((x,))))

    # Steps that were written for Keras 2 use these two, which TensorFlow's back end keeps.

    def compiled_loss(
        self,
        y: Structure,
        y_pred: Structure,
        sample_weight: Structure = None,
        regularization_losses: object = None,
    ) -> Tensor:
        """`compute_loss` adds the model's regularisation losses itself."""
        loss = self.compute_loss(None, y, y_pred, sample_weight)
        private.loss_tracker(self).update_state(loss, private.flatten(y_pred)[0].shape[0])
        return loss

    @property
    def compiled_metrics(self) -> SimpleNamespace:
        metrics = private.compiled_metrics(self)
        return SimpleNamespace(
            update_state=metrics.update_state if metrics else lambda *a, **k: None
        )
