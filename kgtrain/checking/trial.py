"""One trial: some work on scratch tables, against the reference.

As a program, it reads trials from standard input and prints a line of JSON for each.
"""

import faulthandler
import json
import sys
from typing import Any, NamedTuple

from kgtrain.checking.comparisons import COMPARISONS, Result
from kgtrain.checking.scratch import scratch_graph
from kgtrain.config.schema import Config

_HUNG_SECONDS = 600


class Trial(NamedTuple):
    comparison: str  # a key of `COMPARISONS`
    settings: dict[str, Any]  # with a precision other than `auto`
    seconds: float = 0.0  # to time it for; 0 for not at all
    entities: int = 3000
    relations: int = 12

    def changed(self, settings: dict[str, Any]) -> "Trial":
        return self._replace(settings=self.settings | settings)

    @property
    def starts_workers(self) -> bool:
        parallel = Config().updated(self.settings).parallel
        return parallel.is_sharded or parallel.workers + parallel.updaters > 1

    def run(self) -> Result:
        graph = scratch_graph(self.entities, self.relations)
        return COMPARISONS[self.comparison](Config().updated(self.settings), graph, self.seconds)


def main() -> None:
    for fields in json.load(sys.stdin):
        faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
        print(json.dumps(Trial(*fields).run()._asdict()), flush=True)


if __name__ == "__main__":
    main()
