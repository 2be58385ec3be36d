"""Keras's own EfficientNet, and the U-Net of its segmentation tutorials."""

import keras
from keras import layers
from keras.src.applications.efficientnet import DEFAULT_BLOCKS_ARGS, EfficientNet

from tests.items.models import random_like


def _built(model):
    weights = random_like([variable.value for variable in model.trainable_variables])
    state = [variable.value for variable in model.non_trainable_variables]
    return weights, lambda weights, item: model.stateless_call(weights, state, item[None])[0][0]


def efficientnet():
    blocks = [DEFAULT_BLOCKS_ARGS[0], DEFAULT_BLOCKS_ARGS[2]]  # the second has a stride and a skip
    options = {"weights": None, "include_top": False, "pooling": "avg"}
    return _built(EfficientNet(0.1, 1, 32, blocks_args=blocks, **options))


def unet():
    inputs = keras.Input((None, None, 3))
    fine = layers.Conv2D(4, 3, padding="same", activation="relu")(inputs)
    x = layers.SeparableConv2D(6, 3, padding="same")(layers.MaxPooling2D()(fine))
    x = layers.GroupNormalization(2)(layers.AveragePooling2D(3, 2, padding="same")(x))
    x = layers.Conv2DTranspose(4, 3, strides=2, padding="same")(x)
    x = layers.Concatenate()([layers.UpSampling2D()(x), fine])
    return _built(keras.Model(inputs, layers.Conv2D(3, 1, activation="softmax")(x)))
