"""The programs with loops and branches, in eager PyTorch, where those are Python's own."""

import itertools
from typing import Any

import torch
from torch.nn import functional

from benchmarks import in_torch
from benchmarks.in_torch import as_parameter, tanh_network
from benchmarks.workloads import EPSILON, LEARNING_RATE


class Programs(in_torch.Programs):
    def neural_ode(self, steps: int, weights: Any, batches: Any) -> Any:
        weights, h = [as_parameter(each.T) for each in weights], 1 / steps
        batches = itertools.cycle([(torch.tensor(x), torch.tensor(y)) for x, y in batches])
        optimizer = torch.optim.Adam(weights, LEARNING_RATE, eps=EPSILON, fused=True)

        def step() -> Any:
            y, goal = next(batches)
            optimizer.zero_grad()
            for _ in range(steps):  # `alpha` scales and adds in one op
                k1 = tanh_network(weights, y)
                k2 = tanh_network(weights, y.add(k1, alpha=h / 2))
                k3 = tanh_network(weights, y.add(k2, alpha=h / 2))
                k4 = tanh_network(weights, y.add(k3, alpha=h))
                y = y.add((k1 + k4).add(k2 + k3, alpha=2), alpha=h / 6)
            loss = functional.mse_loss(y, goal)
            loss.backward()
            optimizer.step()
            return loss

        return step, lambda loss: loss.item()

    def hmc(self, x: Any, labels: Any, leaps: int, stride: float, start: Any, push: Any) -> Any:
        x, labels, start, push = map(torch.tensor, (x, labels, start, push))
        position, accepted = start, 0

        def potential(q: Any) -> Any:
            loss = functional.binary_cross_entropy_with_logits(x @ q, labels, reduction="sum")
            return loss.add(q @ q, alpha=0.5)

        def energy(q: Any, p: Any) -> Any:
            return potential(q).add(p @ p, alpha=0.5)

        def trajectory(q: Any, p: Any) -> Any:
            for _ in range(leaps):
                q = q.add(p, alpha=stride / 2).requires_grad_()
                (slope,) = torch.autograd.grad(potential(q), q)
                p = p.sub(slope, alpha=stride)
                q = q.detach().add(p, alpha=stride / 2)
            return q, p

        def step() -> Any:
            nonlocal position, accepted
            p = torch.randn_like(position)
            new_q, new_p = trajectory(position, p)
            if torch.rand(()).log() < energy(position, p) - energy(new_q, new_p):
                position, accepted = new_q, accepted + 1
            return position

        def check(_: Any) -> Any:
            assert accepted > 0
            return (trajectory(start, push)[0] - start).abs().sum()

        return step, check

    def decoding(self, heads: int, weights: Any, firsts: Any) -> Any:
        table, places, blocks, head = weights
        table, places, head = map(torch.tensor, (table, places, head))
        blocks = [[torch.tensor(kernel) for kernel in block] for block in blocks]
        (length, width), batch = places.shape, len(firsts[0])
        caches = [torch.zeros(2, batch, heads, length, width // heads).unbind() for _ in blocks]
        firsts = itertools.cycle([torch.tensor(each) for each in firsts])

        def norm(x: Any) -> Any:
            return functional.layer_norm(x, (width,))

        @torch.inference_mode()
        def step() -> Any:
            token, text = next(firsts), []
            for i in range(length):
                x = functional.embedding(token, table) + places[i]
                for (inward, outward, up, down), (keys, values) in zip(blocks, caches, strict=True):
                    q, k, v = (norm(x) @ inward).view(batch, 3, heads, 1, -1).unbind(1)
                    keys[:, :, i : i + 1], values[:, :, i : i + 1] = k, v
                    # Shapes are free to change here, so slices take the place of the mask.
                    past = keys[:, :, : i + 1], values[:, :, : i + 1]
                    mixed = functional.scaled_dot_product_attention(q, *past)
                    x.addmm_(mixed.reshape(batch, width), outward)
                    x.addmm_((norm(x) @ up).relu_(), down)
                token = (norm(x) @ head).argmax(-1)
                text.append(token)
            return torch.stack(text)

        return step, torch.sum
