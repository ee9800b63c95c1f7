"""The custom model that stored fixtures name. Do not change, move or rename it."""

import flax.linen as nn


class Net(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, images, train):
        x = nn.Dense(6, use_bias=False)(images.mean((1, 2)))
        features = nn.tanh(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))
        head_input = nn.Dropout(0.1, deterministic=not train)(features)
        return nn.Dense(self.num_classes)(head_input), features
