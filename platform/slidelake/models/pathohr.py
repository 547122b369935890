"""PathoHR: the merging encoder in front of a narrow TANGLE head."""

from typing import ClassVar

from pydantic import Field

from slidelake.models.tangle import Tangle, TangleOptions


class PathoHR(Tangle):
    """PathoHR (Luo et al., 2025): z = Tangle(MergingEncoder(x)). The network adds the encoder, as `merge` is on.

    x is (bags, patches, dim), the merged bag is (bags, patches / 2, merge_width) and z is (bags, width).
    """

    class Options(TangleOptions):
        """TANGLE's options, with a narrower default width."""

        width: int = Field(256, ge=4, le=4096)

    defaults: ClassVar = Tangle.defaults | {"merge": True}
