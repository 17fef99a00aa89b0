"""cachecomp beside other ways of loading the same data. `scripts/bench --help` says how to run it."""
