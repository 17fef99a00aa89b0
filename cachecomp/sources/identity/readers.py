"""Which libraries read files or call services where a build can watch them, and which do not."""

import sys
from collections.abc import Collection

# Each of these reads through Python, or through a function in `NATIVE_READERS`, or has a name in `_UNSEEN_NAMES`.
_WATCHED = {"PIL", "albucore", "albumentations", "cachecomp", "cv2", "datasets", "einops", "h5py", "kornia", "lightly"}
_WATCHED |= {"matplotlib", "nibabel", "numpy", "omegaconf", "pandas", "pycocotools", "pydantic", "pydicom", "scipy"}
_WATCHED |= {"skimage", "sklearn", "tifffile", "timm", "tokenizers", "torch", "torchvision", "tqdm", "transformers"}
_WATCHED |= {"numba", "typing_extensions", "yaml", *sys.stdlib_module_names}
_WATCHED -= {"ctypes", "_ctypes", "dbm", "linecache", "shelve"}
_UNSEEN_NAMES = {"CascadeClassifier", "FileStorage", "HDFStore", "VideoCapture", "VideoReader", "dnn", "from_file"}
_UNSEEN_NAMES |= {"h5f", "jit", "read_hdf", "read_orc", "read_parquet", "read_video", "video_clips"}

# Functions that open the path which they are given without Python's `open`: a module, and the way to each from there.
NATIVE_READERS = {
    "cv2": ("imcount", "imread", "imreadWithMetadata", "imreadanimation", "imreadmulti", "readOpticalFlow"),
    "h5py": ("File.__init__",),
    "pyarrow.parquet": ("ParquetDataset.__init__", "ParquetFile.__init__"),
    "soundfile": ("SoundFile.__init__",),
    "torchvision.io.image": ("torch.ops.image.read_file",),
}
# Clients whose sockets are not Python's.
SERVICE_CLIENTS = {"MySQLdb", "confluent_kafka", "grpc", "psycopg", "psycopg2", "pycurl", "pyodbc", "zmq"}


def may_read_unseen(packages: Collection[str], names: Collection[str], imported_late: Collection[str]) -> bool:
    """Whether code that uses these packages and names could read a file without the build's seeing it."""
    wrapped_if_loaded = {"cv2", "h5py", "torchvision"}  # A function that imports one may do so after the wrapping.
    return bool(set(packages) - _WATCHED or _UNSEEN_NAMES.intersection(names) or wrapped_if_loaded & set(imported_late))
