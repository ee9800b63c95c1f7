"""Three DINOv2 ViTs at 126 px, for a laptop. See docs/results.md for its scores.

sslkd train --config=isic2018_fast --workdir=runs/fast --config.data.path=FOLDER
"""

from ml_collections import ConfigDict
from sslkd.configs import isic2018


def get_config() -> ConfigDict:
    config = isic2018.get_config()
    config.data.image_size = 126
    config.augment.update(zoom=0.25, jitter=0.2)
    config.model.update(
        name="vit_small_patch14_dinov2",
        weights="timm/vit_small_patch14_dinov2.lvd142m",
        frozen_blocks=4,
        dropout=0.2,
    )
    config.method.update(threshold=0.8, distillation_weight=0.3, temperature=2.0)
    config.train.update(learning_rate=1e-4, layer_decay=0.8, head_factor=10.0)
    config.train.schedule = "warmup_cosine"
    config.train.update(rounds=2, epochs=7, steps_per_epoch=44, validate_every=7)
    config.train.update(balance=0.5, class_weights="none", pseudo_labels_per_class=1000)
    return config
