"""The programs as a PyTorch user would write them: eager, with the fused Adam."""

import itertools
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks import models_in_torch
from benchmarks.workloads import EPSILON, LEARNING_RATE


def as_parameter(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(array), requires_grad=True)


def _distance(parameter: torch.Tensor, start: np.ndarray) -> float:
    return np.abs(parameter.detach().cpu().numpy() - start).sum(dtype=np.float64)


def tanh_network(weights: Any, x: Any) -> Any:
    for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = torch.tanh(functional.linear(x, w, b))
    return functional.linear(x, *weights[-2:])


class Programs:
    def __init__(self, compiled: bool = False) -> None:
        """`compiled` puts the model and the loss of `_training` under `torch.compile`."""
        self.compiled = compiled

    def chain(self, length: int, x: Any, w: Any, c: Any) -> Any:
        x, w, c = torch.tensor(x), as_parameter(w), as_parameter(c)

        def step() -> Any:
            y = x
            for _ in range(length):
                y = torch.tanh(y * w + c)
            return torch.autograd.grad(y.sum(), [w, c])

        return step, lambda grads: torch.stack(grads).abs().sum()

    def mlp(self, weights: Any, batches: Any) -> Any:
        weights = [as_parameter(each.T) for each in weights]

        def model(x: Any) -> Any:
            for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
                x = torch.relu(functional.linear(x, w, b))
            return functional.linear(x, *weights[-2:])

        return self._training(model, weights, [tuple(map(torch.tensor, each)) for each in batches])

    def _training(self, model: Any, weights: Any, batches: Any) -> Any:
        batches = itertools.cycle(batches)
        optimizer = torch.optim.Adam(weights, LEARNING_RATE, eps=EPSILON, fused=True)

        def loss_of(x: Any, labels: Any) -> Any:
            return functional.cross_entropy(model(x), labels)

        # That compiles the backward pass too. Adam is one fused kernel already.
        forward = torch.compile(loss_of) if self.compiled else loss_of

        def step() -> Any:
            optimizer.zero_grad()
            loss = forward(*next(batches))
            loss.backward()
            optimizer.step()
            return loss

        return step, lambda loss: loss.item()

    def model(self, name: str, sizes: list[Any], batches: Any) -> Any:
        sizes = [*sizes, batches[0][0].shape[1]] if name == "gpt" else sizes
        model = getattr(models_in_torch, name)(*sizes)
        batches = [(torch.tensor(x), torch.tensor(y).flatten()) for x, y in batches]
        batches = [(x.permute(0, 3, 1, 2) if x.ndim == 4 else x, y) for x, y in batches]
        step, check = self._training(model, model.parameters(), batches)
        if name == "gpt":  # dropout's draws differ, so the loss is compared before training
            loss = functional.cross_entropy(model.eval()(batches[0][0]), batches[0][1]).item()
            model.train()
            return step, lambda _: loss
        return step, check

    def lora(self, folder: str, downs: Any, batches: Any) -> Any:
        model = models_in_torch.AdaptedGPT2(folder, downs)
        batches = [(torch.tensor(x), torch.tensor(y).flatten()) for x, y in batches]
        return self._training(model, model.parameters(), batches)

    def cnn(self, weights: Any, batches: Any) -> Any:
        last = torch.channels_last
        filters = [torch.tensor(w).permute(3, 2, 0, 1) for w in weights[:-2:2]]
        filters = [w.contiguous(memory_format=last).requires_grad_() for w in filters]
        biases, dense = [as_parameter(b) for b in weights[1::2]], as_parameter(weights[-2].T)

        def model(x: Any) -> Any:
            for w, b in zip(filters, biases, strict=False):
                x = functional.max_pool2d(torch.relu(functional.conv2d(x, w, b)), 2)
            return functional.linear(x.permute(0, 2, 3, 1).flatten(1), dense, biases[-1])

        batches = [(torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(y)) for x, y in batches]
        return self._training(model, [*filters, *biases, dense], batches)

    def transformer(self, heads: int, table: Any, places: Any, kernels: Any, batches: Any) -> Any:
        table, places, width = as_parameter(table), as_parameter(places), table.shape[1]
        dense = [(as_parameter(w.T), as_parameter(np.zeros(w.shape[1], "f"))) for w in kernels]
        norms = [torch.nn.LayerNorm(width) for _ in range(len(kernels) // 3)]

        def model(tokens: Any) -> Any:
            x = functional.embedding(tokens, table) + places
            for block in range(len(kernels) // 6):
                *inward, out, up, down = dense[6 * block : 6 * block + 6]
                parts = [functional.linear(x, *each).unflatten(2, (heads, -1)) for each in inward]
                mixed = functional.scaled_dot_product_attention(
                    *[each.transpose(1, 2) for each in parts], is_causal=True
                )
                x = norms[2 * block](x + functional.linear(mixed.transpose(1, 2).flatten(2), *out))
                hidden = torch.relu(functional.linear(x, *up))
                x = norms[2 * block + 1](x + functional.linear(hidden, *down))
            return functional.linear(x, *dense[-1]).flatten(0, 1)

        weights = [table, places, *itertools.chain(*dense, *[n.parameters() for n in norms])]
        batches = [(torch.tensor(x), torch.tensor(y).flatten()) for x, y in batches]
        return self._training(model, weights, batches)

    def physics(self, weights: Any, batches: Any) -> Any:
        weights = [as_parameter(each.T) for each in weights]
        points = itertools.cycle(
            [(as_parameter(p[:, :1]), as_parameter(p[:, 1:])) for p, _ in batches]
        )
        optimizer = torch.optim.Adam(weights, LEARNING_RATE, eps=EPSILON, fused=True)

        def step() -> Any:
            x, t = next(points)
            optimizer.zero_grad()
            u = tanh_network(weights, torch.cat([x, t], 1))
            u_x, u_t = torch.autograd.grad(u, [x, t], torch.ones_like(u), create_graph=True)
            (u_xx,) = torch.autograd.grad(u_x, x, torch.ones_like(u), create_graph=True)
            loss = ((u_t + u * u_x - 0.01 * u_xx) ** 2 + (u - x) ** 2).mean()
            loss.backward(inputs=weights)
            optimizer.step()
            return loss

        return step, lambda loss: loss.item()

    def jacobian(self, weights: Any, batches: Any) -> Any:
        weights, point = [as_parameter(each.T) for each in weights], torch.tensor(batches[0][0])

        weights = [each.detach() for each in weights]
        jacobian = torch.func.jacrev(lambda x: tanh_network(weights, x))
        return lambda: jacobian(point), lambda found: found.abs().sum()

    def per_example(self, weights: Any, batches: Any) -> Any:
        weights, (x, labels) = (
            [torch.tensor(each.T.copy()) for each in weights],
            map(torch.tensor, batches[0]),
        )

        def loss(weights: Any, x: Any, label: Any) -> Any:
            return functional.cross_entropy(tanh_network(weights, x[None]), label[None])

        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
        return lambda: gradients(weights, x, labels), lambda found: sum(
            g.abs().sum() for g in found
        )

    def hessian(self, weights: Any, batches: Any) -> Any:
        weights, point = (
            [torch.tensor(each.T.copy()) for each in weights],
            torch.tensor(batches[0][0]),
        )
        # Twice in reverse mode is faster here than `torch.func.hessian`.
        hessian = torch.func.jacrev(torch.func.grad(lambda x: tanh_network(weights, x).sum()))
        return lambda: hessian(point), lambda found: found.abs().sum()

    def adam(self, start: Any, grad: Any) -> Any:
        parameter = as_parameter(start)
        parameter.grad = torch.tensor(grad)
        optimizer = torch.optim.Adam([parameter], LEARNING_RATE, eps=EPSILON, fused=True)
        return optimizer.step, lambda _: _distance(parameter, start)

    def sparse_adagrad(self, table: Any, rows: Any, values: Any) -> Any:
        torch.sparse.check_sparse_tensor_invariants.disable()
        parameter, values = as_parameter(table), torch.tensor(values)
        optimizer = torch.optim.Adagrad([parameter], 0.1, initial_accumulator_value=0.1)
        grads = itertools.cycle(
            [torch.sparse_coo_tensor(torch.tensor(r)[None], values, table.shape) for r in rows]
        )

        def step() -> None:
            parameter.grad = next(grads)
            optimizer.step()

        return step, lambda _: _distance(parameter, table)
