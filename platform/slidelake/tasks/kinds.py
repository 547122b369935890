"""The tasks that a study can name."""

from typing import Annotated

from pydantic import Field

from slidelake.tasks.classification import Classification
from slidelake.tasks.horizon import Horizon
from slidelake.tasks.regression import Regression
from slidelake.tasks.survival import Survival

NamedTask = Annotated[Regression | Classification | Survival, Field(discriminator="kind")]
AnyTask = Annotated[Regression | Classification | Survival | Horizon, Field(discriminator="kind")]
"""The named tasks, and those that one of them can become once it has read its patients."""
