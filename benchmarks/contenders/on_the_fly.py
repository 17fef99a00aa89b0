"""torch's DataLoader on the source itself."""

import numpy as np
import torch

from benchmarks.job import labels
from benchmarks.machine import CORES
from benchmarks.workloads import BATCH


def settings(workload):
    other = 2 * CORES if workload.data == "photos" else 0  # Light samples may not be worth sending between processes.
    return [{"workers": CORES}, {"workers": other}]


def loader(job, store, workers):
    dataset, collate = _tokenising(job) if job.workload.data == "text" else (job.dataset(job.transform()), None)
    return program(dataset, store, workers, collate)


def program(dataset, store, workers, collate=None):
    return torch.utils.data.DataLoader(
        dataset, BATCH, shuffle=True, num_workers=workers, collate_fn=collate, persistent_workers=workers > 0
    )


def _tokenising(job):
    """A batch at a time, which is the tokenizer's fastest way."""
    texts, tokenizer = job.texts(), job.tokenizer()

    def collate(samples):
        encodings = tokenizer.encode_batch([text for text, _ in samples])
        ids = np.stack([np.from_dlpack(each.ids_dlpack) for each in encodings], dtype=np.int64)
        mask = np.stack([np.from_dlpack(each.attention_mask_dlpack) for each in encodings], dtype=np.int64)
        tokens = {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}
        return tokens, torch.tensor([label for _, label in samples])

    return [(texts[label], label) for label in labels(len(texts), job.rows).tolist()], collate
