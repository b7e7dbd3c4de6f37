"""Whole models in PyTorch's idiom: channels-last, `nn.LSTM` and its fused attention."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from benchmarks.workloads import DROPOUT, VOCABULARY, initial_kernel


@torch.no_grad()
def _with_shared_weights(model: nn.Module) -> nn.Module:
    """The values are those of Keras's kernels, in PyTorch's layouts."""
    number = 0
    for part in model.modules():
        for name, weight in part.named_parameters(recurse=False):
            if "bias" in name:
                weight.zero_()
            elif weight.ndim > 1:
                order = (2, 3, 1, 0) if weight.ndim == 4 else (1, 0)
                order = (2, 3, 0, 1) if getattr(part, "groups", 1) > 1 else order
                view = weight if isinstance(part, nn.Embedding) else weight.permute(order)
                values = initial_kernel(number, tuple(view.shape))
                if isinstance(part, nn.GRU):  # its reset gate comes first
                    update, reset, candidate = np.split(values, 3, 1)
                    values = np.hstack([reset, update, candidate])
                view.copy_(torch.tensor(values))
                number += 1
    return model.to(memory_format=torch.channels_last)


def _conv(depth: int, width: int, size: int, stride: int, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(depth, width, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width))


class _Residual(nn.Module):
    def __init__(self, depth: int, width: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _conv(depth, width, 3, stride), _conv(width, width, 3, 1)
        self.shortcut = _conv(depth, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Any) -> Any:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def _classifier(layers: list[nn.Module], width: int) -> nn.Module:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return _with_shared_weights(nn.Sequential(*layers, *head))


def resnet(widths: list[int], blocks: int) -> nn.Module:
    layers, depth = [_conv(3, widths[0], 3, 1), nn.ReLU(inplace=True)], widths[0]
    for i, width in enumerate(widths):
        for block in range(blocks):
            layers.append(_Residual(depth, width, 2 if i and not block else 1))
            depth = width
    return _classifier(layers, depth)


def separable(widths: list[int]) -> nn.Module:
    layers = [_conv(3, widths[0], 3, 1), nn.ReLU6(inplace=True)]
    for i, (depth, width) in enumerate(itertools.pairwise(widths), 1):
        layers += [_conv(depth, depth, 3, 1 + i % 2, depth), nn.ReLU6(inplace=True)]
        layers += [_conv(depth, width, 1, 1), nn.ReLU6(inplace=True)]
    return _classifier(layers, widths[-1])


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.inward = nn.ModuleList([nn.Linear(width, width) for _ in range(3)])
        self.outward = nn.Sequential(nn.Linear(width, width), nn.Dropout(DROPOUT))
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide, nn.Dropout(DROPOUT))

    def forward(self, x: Any) -> Any:
        y = self.norm(x)
        parts = [each(y).unflatten(2, (self.heads, -1)).transpose(1, 2) for each in self.inward]
        rate = DROPOUT if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(*parts, dropout_p=rate, is_causal=True)
        x = x + self.outward(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Embeddings(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)

    def forward(self, tokens: Any) -> Any:
        return self.tokens(tokens) + self.places.weight


def gpt(blocks: int, width: int, heads: int, length: int) -> nn.Module:
    layers = [_Embeddings(length, width), *[_Block(width, heads) for _ in range(blocks)]]
    head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY), nn.Flatten(0, 1)
    return _with_shared_weights(nn.Sequential(*layers, *head))


class AdaptedGPT2(nn.Module):
    """tutorials/gpt2.py. The published weights are plain tensors, so only the adapters train."""

    def __init__(self, folder: str, downs: list[np.ndarray]) -> None:
        super().__init__()
        self.config = json.loads(Path(folder, "config.json").read_text())
        # Read, as eagerflow does: in this file, mapped weights would lie at odd addresses.
        stored = load_file(Path(folder, "model.safetensors"), backend="pread")
        self.frozen = {name.removeprefix("transformer."): each for name, each in stored.items()}
        width, rank = downs[0].shape
        self.downs = nn.ParameterList(torch.tensor(each) for each in downs)
        outputs = [3 * width, width] * self.config["n_layer"]
        self.ups = nn.ParameterList(torch.zeros(rank, size) for size in outputs)

    def _dense(self, x: Any, name: str) -> Any:
        return torch.addmm(self.frozen[f"{name}.bias"], x, self.frozen[f"{name}.weight"])

    def _adapted(self, x: Any, name: str, number: int) -> Any:
        return self._dense(x, name).addmm_(x @ self.downs[number], self.ups[number])

    def _norm(self, x: Any, name: str) -> Any:
        scale, offset = self.frozen[f"{name}.weight"], self.frozen[f"{name}.bias"]
        return functional.layer_norm(
            x, x.shape[1:], scale, offset, self.config["layer_norm_epsilon"]
        )

    def forward(self, tokens: Any) -> Any:
        (batch, length), table = tokens.shape, self.frozen["wte.weight"]
        x = (functional.embedding(tokens, table) + self.frozen["wpe.weight"][:length]).flatten(0, 1)
        for n in range(self.config["n_layer"]):
            heads = self._adapted(self._norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn", 2 * n)
            parts = heads.view(batch, length, 3, self.config["n_head"], -1).unbind(2)
            mixed = functional.scaled_dot_product_attention(
                *[each.transpose(1, 2) for each in parts], is_causal=True
            )
            mixed = mixed.transpose(1, 2).reshape(x.shape)
            x = x + self._adapted(mixed, f"h.{n}.attn.c_proj", 2 * n + 1)
            hidden = self._dense(self._norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc")
            x = x + self._dense(functional.gelu(hidden, approximate="tanh"), f"h.{n}.mlp.c_proj")
        return functional.linear(self._norm(x, "ln_f"), table)


class _Recurrent(nn.Module):
    def __init__(self, cell: str, units: int) -> None:
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, 64)
        self.cell = getattr(nn, cell)(64, units, batch_first=True)
        self.head = nn.Linear(units, VOCABULARY)

    def forward(self, tokens: Any) -> Any:
        return self.head(self.cell(self.table(tokens))[0]).flatten(0, 1)


def recurrent(cell: str, units: int) -> nn.Module:
    return _with_shared_weights(_Recurrent(cell, units))


class _Graph(nn.Module):
    def __init__(self, width: int, edges: np.ndarray) -> None:
        super().__init__()
        self.senders, self.receivers = torch.tensor(edges)
        self.layers = nn.ModuleList([nn.Linear(width, size) for size in (width, width, width, 10)])

    def forward(self, x: Any) -> Any:
        for layer in self.layers[:-1]:
            x = layer(x)
            sent = x.index_select(0, self.senders)
            messages = torch.zeros_like(x).index_add_(0, self.receivers, sent)
            x = torch.add(x, messages, alpha=len(x) / len(sent)).relu_()
        return self.layers[-1](x)


def graph(width: int, edges: np.ndarray) -> nn.Module:
    return _with_shared_weights(_Graph(width, edges))
