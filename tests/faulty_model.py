"""A model that fails in mid-run, and one that is slow in one worker."""

import sys
import time
from itertools import count

from kgtrain.models.bilinear import DistMult

_calls = count()


class Faulty(DistMult):
    name = "faulty"

    def tail_query(self, head, relation):
        if next(_calls) == 5:
            raise ArithmeticError("a planted fault")
        return head * relation


class Lopsided(DistMult):
    name = "lopsided"

    def tail_query(self, head, relation):
        time.sleep(0.03 if sys.argv[-1] == "worker 0" else 0)
        return head * relation
