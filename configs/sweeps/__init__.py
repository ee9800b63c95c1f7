"""Shipped sweeps, named on the command line by `sslkd sweep --config`."""

import dataclasses

from sslkd.configs.sweeps import ablations, paper

SWEEPS = {
    **paper.SWEEPS,
    **{
        f"{name}_small": dataclasses.replace(
            sweep, config=f"{sweep.config}_small", about="The same at small size."
        )
        for name, sweep in paper.SWEEPS.items()
    },
    **ablations.SWEEPS,
}
