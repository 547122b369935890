"""The tasks that a study can name."""

from typing import Annotated

from pydantic import Field

from slidelake.tasks.classification import Classification
from slidelake.tasks.regression import Regression
from slidelake.tasks.survival import Survival

AnyTask = Annotated[Regression | Classification | Survival, Field(discriminator="kind")]
