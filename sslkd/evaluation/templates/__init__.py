"""The report's page and the model card. In HTML, every value is escaped."""

from typing import Any

import jinja2

from sslkd.evaluation.formatting import describe_training_data, percent
from sslkd.evaluation.metrics import CLASS_METRIC_LABELS, METRIC_LABELS


def render(template: str, /, **values: Any) -> str:
    """Fills in a template of this folder."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sslkd.evaluation"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "percent": percent,
        "describe_training_data": describe_training_data,
        "count": "{:,}".format,
    }
    environment.globals |= {
        "METRIC_LABELS": METRIC_LABELS,
        "CLASS_METRIC_LABELS": CLASS_METRIC_LABELS,
    }
    return environment.get_template(template).render(**values)
