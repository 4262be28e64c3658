"""Tables divided among workers. Row i is row `i // shards` of shard `i % shards`, and only its owner moves it."""
