"""Several trained models as one, whose score is a weighted mean of theirs."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from kgtrain.config.schema import ModelConfig
from kgtrain.models.base import Model
from kgtrain.models.tables import ENTITY, Index, TableSpec

ENSEMBLE = "ensemble"


class Member(NamedTuple):
    model: Model
    weight: float


class Ensemble(Model):
    """An entity's row is the members' rows side by side. Their other tables have the member's number before the name.

    It has no `name`, because it cannot be trained.
    """

    def __init__(self, members: list[Member]) -> None:
        super().__init__(ModelConfig(name=ENSEMBLE, dim=sum(member.model.dim for member in members)))
        self.members = members
        self.columns = side_by_side([member.model.dim for member in members])

    @property
    def one_relation_per_chunk(self) -> bool:
        return any(member.model.one_relation_per_chunk for member in self.members)

    @property
    def scoring_tables(self) -> dict[str, TableSpec]:
        tables = {ENTITY: self.table(ENTITY, Index.ENTITY, self.dim, exported_as="entities")}
        for number, member in enumerate(self.members):
            for table in member.model.scoring_tables.values():
                if table.name != ENTITY:
                    name = table_name(number, table.name)
                    tables[name] = table._replace(name=name, exported_as=None)
        return tables

    def tables_of(self, number: int, tables: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """One member's part of the ensemble's tables, with no copy."""
        names = (name for name in self.members[number].model.scoring_tables if name != ENTITY)
        return {name: tables[table_name(number, name)] for name in names} | {
            ENTITY: tables[ENTITY][:, self.columns[number]]
        }


def table_name(member: int, table: str) -> str:
    return f"member{member + 1}.{table}"


def side_by_side(widths: list[int]) -> list[slice]:
    return [slice(stop - width, stop) for width, stop in zip(widths, accumulate(widths), strict=True)]
