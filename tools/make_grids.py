"""Write the grid constants of the IQ formats, as the `gguf` package defines them.

Each point is one little-endian u16 with a digit per weight, lowest first. A digit is the rank of
the weight among the grid's levels.
"""

from pathlib import Path

import numpy as np
from gguf import quants

OUT = Path(__file__).parents[1] / "crates/plait-weights/src/format/grids"
GRIDS = {
    "iq1": quants.IQ1_S,
    "iq2_xxs": quants.IQ2_XXS,
    "iq2_xs": quants.IQ2_XS,
    "iq2_s": quants.IQ2_S,
    "iq3_xxs": quants.IQ3_XXS,
    "iq3_s": quants.IQ3_S,
}


def main() -> None:
    for name, quant in GRIDS.items():
        quant.init_grid()
        points = np.asarray(quant.grid).reshape(quant.grid_shape)
        digits = np.searchsorted(quant.grid_map, points)
        shifts = np.arange(0, 16, 16 // points.shape[1])
        (digits << shifts).sum(axis=1).astype("<u2").tofile(OUT / f"{name}.bin")


if __name__ == "__main__":
    main()
