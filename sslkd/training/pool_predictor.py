"""What a method may learn about the training images between epochs."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from sslkd.data.tasks import SingleLabelTask


@dataclasses.dataclass
class EnsemblePoolPredictor:
    """`sslkd.methods.base.PoolPredictor`, for the ensemble as it stands.

    Attributes:
        forward: `Trainer.forward`, with the variables given.
        train_indices: The number in the image store of each row of the pool.
        key: That of the weak views.
    """

    task: SingleLabelTask
    budget: int
    forward: Callable[..., Float[np.ndarray, "K N C"]]
    train_indices: Int[np.ndarray, " N"]
    key: PRNGKeyArray

    def __call__(
        self, rows: Int[np.ndarray, " M"], *, plain: bool = False
    ) -> Float[np.ndarray, "M *F C"]:
        if not len(rows):
            return np.empty((0, *self.task.outcome_names.shape))
        logits = self.forward(self.train_indices[rows], None if plain else self.key)
        return self.task.distributions(logits)

    def extract_features(self) -> tuple[Float[np.ndarray, "N *F C"], Float[np.ndarray, "N D"]]:
        outputs = self.forward(self.train_indices, kind="features")
        logits, features = np.split(outputs, [len(self.task.classes)], axis=-1)
        joined = np.hstack(list(features))
        joined *= len(features) ** -0.5
        return self.task.distributions(logits), joined
