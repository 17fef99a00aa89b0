"""The numbers that trade speed against memory or start-up time. None of them changes a result."""

# Building: the size of shards.
MOST_SHARDS = 4096  # Of one field. Each is a memory map, and Linux allows 65,530 of those.
LEAST_SHARDS = 32  # So that a small build still spreads over the cores.
LEAST_SHARD_ROWS = 16

# Building: how many rows are made beforehand.
SPOT_CHECK_ROWS = 3  # Of those that look up to date.
SPOT_CHECK_SECONDS = 1.0  # After which no further row is begun.
PROBED_ROWS = 3  # Of those that are missing, to learn their size and cost.
PROBED_ROWS_AT_MOST = 24  # Where their sizes differ, or where there are over MANY_ROWS quick ones.
MANY_ROWS = 2000
QUICK_ROW_SECONDS = 2e-3

# Building: where tasks run.
THREADED_ROW_SECONDS = 300e-6  # On quicker rows, threads would queue for the GIL,
MOST_BUILD_THREADS = 8  # and so would more threads than this.
WORTH_LIGHT_PROCESSES_SECONDS = 0.6  # Work that pays for workers which import only numpy and a decoder,
WORTH_TORCH_PROCESSES_SECONDS = 5.0  # and for workers which import torch as well.
