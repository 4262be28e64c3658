"""The `Ranker` protocol, the rankers, and the evaluation and top-k search that take one."""
