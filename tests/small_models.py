"""A user's own models, small enough that whole runs take a second, and each family in small."""

import flax.linen as nn

from sslkd.models import MODELS

SMALL = {
    "resnet": MODELS["resnet6"](3),
    "bottleneck": MODELS["resnet50"](3, depths=(1, 1, 0, 0), widths=(8, 16, 16, 16)),
    "densenet": MODELS["densenet121"](3, depths=(1, 1)),
    "convnext": MODELS["convnext_tiny"](3, depths=(1, 1, 1, 1), width=4),
    "vit": MODELS["vit_small_patch14_dinov2"](3, depth=2, width=128),
}


class Tiny(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, train):
        x = nn.Dense(8, use_bias=False)(images.reshape(images.shape[0], -1))
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        x = nn.Dropout(0.1, deterministic=not train)(nn.tanh(x))
        return nn.Dense(self.num_classes)(x)


class Linear(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(self.num_classes, name="head")(images.mean((1, 2)))


class Headless(nn.Module):
    num_classes: int

    def __call__(self, images, train):
        return images.mean((2, 3))


class Smooth(nn.Module):
    """Gives features, and with no dropout or statistics is easy to write again in NumPy."""

    num_classes: int
    head_name = "head"

    @nn.compact
    def __call__(self, images, train):
        features = nn.tanh(nn.Dense(5, name="body")(images.reshape(images.shape[0], -1)))
        wide = nn.initializers.normal(2)
        return nn.Dense(self.num_classes, kernel_init=wide, name="head")(features), features


class Featured(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, train):
        x = nn.Dense(8, use_bias=False)(images.mean((1, 2)))
        x = nn.tanh(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))
        return nn.Dense(self.num_classes)(nn.Dropout(0.1, deterministic=not train)(x)), x


def bare(num_classes):
    """A built-in model with no block: a stem and a head."""
    return MODELS["resnet6"](num_classes, depths=(0, 0, 0, 0), backend="reference")
