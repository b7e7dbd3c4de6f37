"""Layers."""

from eagerflow.keras.layers.attention import MultiHeadAttention
from eagerflow.keras.layers.base import Layer
from eagerflow.keras.layers.dense import Dense, Embedding
from eagerflow.keras.layers.inputs import Input, InputLayer
from eagerflow.keras.layers.merging import Add, Concatenate, Multiply, add, concatenate, multiply
from eagerflow.keras.layers.normalization import BatchNormalization, LayerNormalization
from eagerflow.keras.layers.recurrent import GRU, LSTM
from eagerflow.keras.layers.simple import (
    Activation,
    Dropout,
    Flatten,
    Lambda,
    LeakyReLU,
    ReLU,
    Reshape,
    Softmax,
)
from eagerflow.keras.layers.windows import (
    AveragePooling1D,
    AveragePooling2D,
    Conv1D,
    Conv2D,
    Conv2DTranspose,
    GlobalAveragePooling1D,
    GlobalAveragePooling2D,
    GlobalMaxPooling1D,
    GlobalMaxPooling2D,
    MaxPooling1D,
    MaxPooling2D,
)

__all__ = [
    "GRU",
    "LSTM",
    "Activation",
    "Add",
    "AveragePooling1D",
    "AveragePooling2D",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNormalization",
    "Concatenate",
    "Conv1D",
    "Conv2D",
    "Conv2DTranspose",
    "Convolution1D",
    "Convolution2D",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAveragePooling1D",
    "GlobalAveragePooling2D",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GlobalMaxPooling1D",
    "GlobalMaxPooling2D",
    "Input",
    "InputLayer",
    "Lambda",
    "Layer",
    "LayerNormalization",
    "LeakyReLU",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPooling1D",
    "MaxPooling2D",
    "MultiHeadAttention",
    "Multiply",
    "ReLU",
    "Reshape",
    "Softmax",
    "add",
    "concatenate",
    "multiply",
]

Convolution1D, Convolution2D = Conv1D, Conv2D
MaxPool1D, MaxPool2D = MaxPooling1D, MaxPooling2D
AvgPool1D, AvgPool2D = AveragePooling1D, AveragePooling2D
GlobalMaxPool1D, GlobalMaxPool2D = GlobalMaxPooling1D, GlobalMaxPooling2D
GlobalAvgPool1D, GlobalAvgPool2D = GlobalAveragePooling1D, GlobalAveragePooling2D
