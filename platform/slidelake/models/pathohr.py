"""PathoHR (Luo et al., 2025): the merging encoder in front of a narrow TANGLE head."""

from typing import ClassVar

from pydantic import Field

from slidelake.models.tangle import Tangle, TangleOptions


class PathoHR(Tangle):
    class Options(TangleOptions):
        width: int = Field(256, ge=4, le=4096)

    defaults: ClassVar = Tangle.defaults | {"merge": True}
