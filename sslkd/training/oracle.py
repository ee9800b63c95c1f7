"""The only way for training to get another true label: by asking, within a budget."""

import dataclasses
from pathlib import Path

import numpy as np
from jaxtyping import Int

from sslkd.data.csv_files import write_csv
from sslkd.data.dataset import Dataset
from sslkd.data.tables import read_table
from sslkd.errors import UserError, format_list
from sslkd.methods.pool import ASKED, BOUGHT, Pool, any_per_image
from sslkd.training.mesh import broadcast_from_primary, is_primary_process

UNKNOWN_LABEL = "?"


@dataclasses.dataclass(frozen=True)
class LabelOracle:
    """Answers from the hidden labels where there are any, and otherwise asks a person.

    Attributes:
        train_indices: The number in the data set of each row of the pool.
        budget: The most labels that the whole run may ask for.
        path: The table of questions and answers.
    """

    dataset: Dataset
    train_indices: Int[np.ndarray, " N"]
    budget: int
    path: Path

    def get_round_budget(self, pool: Pool, rounds_left: int) -> int:
        """An even share of what is left of the budget; 0 if no round would use the answers."""
        left = self.budget - int(any_per_image(pool.round <= ASKED).sum())
        return -(-left // rounds_left) if rounds_left else 0

    def resolve_queries(self, pool: Pool) -> Pool:
        """The pool with the labels that it asks for.

        Raises:
            UserError: If a person has yet to answer, or the method asks for too much.
        """
        asked = np.flatnonzero(any_per_image(pool.round == ASKED))
        if not len(asked):
            return pool
        if self.get_round_budget(pool, 1) < 0:
            raise UserError(f"The method asks for more than train.label_budget={self.budget}.")
        ids, labels = (
            x[self.train_indices[asked]] for x in (self.dataset.ids, self.dataset.labels)
        )
        if (labels == "").any():
            labels[labels == ""] = self._request_annotations(list(ids[labels == ""]))
        targets = self.dataset.task.targets(labels)
        return pool.set_labels(asked, targets, BOUGHT)

    def _request_annotations(self, ids: list[str]) -> list[str]:
        task, answers = self.dataset.task, {}
        if broadcast_from_primary(self.path.exists()):
            table = read_table(self.path)
            cells = table[table.require("label")]
            wrong = cells[
                (cells.map(task.canonicalize_label) == "") & ~cells.isin(["", UNKNOWN_LABEL])
            ]
            table.refuse(
                wrong, f"Write it as the label table would, with {format_list(task.classes, 30)}."
            )
            answers = dict(zip(table[table.id_column], cells, strict=True))
        if waiting := [image for image in ids if not answers.get(image)]:
            if is_primary_process() and (new := [image for image in ids if image not in answers]):
                write_csv(
                    self.path, ["image", "label"], [*answers.items(), *((x, "") for x in new)]
                )
            raise UserError(
                f"The run waits for {len(waiting):,} labels. Fill them in, in {self.path} "
                f"({UNKNOWN_LABEL} where nobody can tell), and the same line again goes on."
            )
        return [task.canonicalize_label(answers[image]) for image in ids]
