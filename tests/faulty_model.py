"""A model that fails in mid-run."""

from itertools import count

from kgtrain.models.bilinear import DistMult

_calls = count()


class Faulty(DistMult):
    name = "faulty"

    def tail_query(self, head, relation):
        if next(_calls) == 5:
            raise ArithmeticError("a planted fault")
        return head * relation
