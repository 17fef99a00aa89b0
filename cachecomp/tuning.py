"""The numbers that trade speed against memory or start-up time. None of them changes a result."""

# Building: the size of shards.
SHARD_BYTES = 64 << 20
MOST_SHARDS = 4096  # Of one field. Each is a memory map, and Linux allows 65,530 of those.
LEAST_SHARDS = 32  # So that a small build still spreads over the cores.
LEAST_SHARD_ROWS = 16
TINY_ROW_SECONDS = 50e-6  # Over MANY_ROWS of quicker rows would take less time to make than so many shards to sync,
TINY_SHARD_BYTES = 1 << 20  # so each of their shards is filled up to this size
TINY_SHARD_ROWS = 32768  # or this number.

# Building: how much is handled in one go.
TENSOR_PARTITION_ROWS = 16384
ITERABLE_PARTITION_ROWS = 64
STREAMED_ROWS_AT_ONCE = 256  # That go through the cached steps.
PENDING_ROW_BYTES = 128 << 10  # Writing and hashing each small row by itself would cost more than making it.
SYNC_THREADS = 8  # A file system commits the files that wait together in one go.
FILES_HASHED_AT_ONCE = 256
THREADED_HASH_BYTES = 32 << 10  # Threads that hash smaller files only fight for the GIL.

# Building: what is read to tell whether it has changed.
HASHED_FILE_BYTES = 8 << 30  # A larger file that a dataset reads goes by its size and times, so touching it rebuilds.
HASHED_MAP_BYTES = 256 << 20  # A larger table or writable array that is mapped from a file goes by that file.
NAMED_FOLDER_FILES = 20_000  # A folder that a dataset names is searched for up to this many files,
NAMED_FOLDER_FILES_PER_ROW = 50  # and this many more for each sample.
COLLECTIONS_BEFORE_A_FULL_ONE = 200  # Of the middle generation, during a build. Python's own figure is 10.

# Building: how many rows are made beforehand.
SPOT_CHECK_ROWS = 3  # Of those that look up to date.
SPOT_CHECK_SECONDS = 1.0  # After which no further row is begun.
PROBED_ROWS = 3  # Of those that are missing, to learn their size and cost.
PROBED_ROWS_AT_MOST = 24  # Where their sizes differ, or where there are over MANY_ROWS quick ones.
MANY_ROWS = 2000
QUICK_ROW_SECONDS = 2e-3
WORKER_CHECK_SHARE = 0.25  # Of the time, the most that the caller spends making its workers' rows again.

# Building: where tasks run.
THREADED_ROW_SECONDS = 300e-6  # On quicker rows, threads would queue for the GIL,
MOST_BUILD_THREADS = 8  # and so would more threads than this.
WORTH_LIGHT_PROCESSES_SECONDS = 0.6  # Work that pays for workers which import only numpy and a decoder,
WORTH_TORCH_PROCESSES_SECONDS = 5.0  # and for workers which import torch as well.

# Loading: workers.
MOST_LOADER_WORKERS = 8  # That many kernels use all the memory's bandwidth, and each has batches waiting.
LIGHT_ROW_BYTES = 256  # Handing smaller rows to a thread, or their addresses to a GPU, costs more than gathering them.
WORTH_A_PROCESS_SECONDS = 2.5e-3  # Of Python for one batch. Sending a batch between processes costs about as much.

# Loading: how much is read in one go.
READ_BYTES = 8 << 20
READ_BYTES_IF_PINNED = 1 << 20  # Batches that share a read are pinned by a copy, so only small ones share.
READ_ROWS = 65536
READ_ROWS_IN_PYTHON = 256  # Where Python handles each sample afterwards,
READ_LIGHT_ROWS_IN_PYTHON = 1024  # and the same for light rows.
SAMPLES_AHEAD_IN_PYTHON = 16  # Per-sample steps run ahead by so many, as saving the generators costs a small sample.
OWN_SAMPLER_LOOK_AHEAD = 64  # Samples taken from the user's own sampler for one read. It may adapt as training goes.
OWN_SHUFFLE_ROWS = 16384  # Fewer are shuffled by torch, since loading our kernel would take longer.
MOST_INDICES_AT_ONCE = 1 << 25  # A RandomSampler beyond this and beyond its dataset stands for an endless one.

# Loading: on a GPU.
GPU_READ_ROWS = 8192  # Where the host touches no pixel, it draws for this many samples at once.
LAUNCH_BYTES = 32 << 20  # Batches share a kernel launch up to this size,
GPU_BYTES_PER_LAUNCH = 8 << 30  # and from a resident cache, up to that size for each so many bytes of the GPU.
MOST_LAUNCHES_AHEAD = 3  # Of the consumer's stream. Their memory cannot be reused until it gets there.
RESIDENT_SHARE_OF_GPU = 0.1  # What resident caches may take. The model may not have taken its own share yet.
RESIDENT_SHARE_OF_FREE_GPU = 0.25
PINNED_SHARE_OF_HOST = 0.5  # Of the free memory, for mapped caches,
STAGING_SHARE_OF_HOST = 0.25  # and for batches that wait to be uploaded.
HOST_BYTES_PER_RANK = 2 << 30  # What a training process may yet need.

# Reading batches.
READ_AHEAD_FIELD_BYTES = 16 << 20  # A smaller field is left to the operating system, which reads it in no time.
READ_AHEAD_TRIED_ROWS = 8  # Of a large gather. They tell whether the rest is in memory.
READ_AHEAD_WARM_GATHERS = 3  # Read-ahead stops after so many gathers in a row that read nothing from the disk.
SMALL_BUFFER_BYTES = 64 << 10  # Below this, malloc recycles by itself, and a copy costs about as much as a view.
STAGE_CHUNK_BYTES = 1 << 20  # Of intermediate images: they stay in the CPU's cache, yet Python runs seldom.
GPU_COPY_CHUNK_BYTES = 32 << 20  # A cache is copied to a GPU through pinned buffers of this size.

# Reading tables.
CSV_CHUNK_BYTES = 2 << 20  # Of text that is parsed at once. Wide tables take up to eight times as much.
TABLE_BLOCK_BYTES = 16 << 20  # Of converted rows, which can be far larger than their text.
MOST_CSV_THREADS = 4  # The calling thread cannot keep up with more.

# Remote caches.
DOWNLOAD_RANGE_BYTES = 16 << 20  # Of one request. An interrupted download resumes after the last whole one.
TRANSFER_THREADS = 16
