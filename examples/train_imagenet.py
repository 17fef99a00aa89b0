"""Train a torchvision classifier from a cache, with DDP, mixed precision and resuming mid-epoch.

    cachecomp build examples/imagenet.yaml
    torchrun --nproc-per-node 8 examples/train_imagenet.py examples/cache/imagenet

Run the same command again to go on from the last checkpoint. Without torchrun it trains in one process.
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torchvision
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import cachecomp


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", help="the recipe's output, which holds train and val")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256, help="for each process")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    parser.add_argument("--max-steps", type=int, help="save and stop at this step, as before a job's time limit")
    return parser.parse_args()


def mixed_precision(device):
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


@torch.no_grad()
def accuracy(model, loader, device):
    model.eval()
    counts = torch.zeros(2, device=device)
    for images, labels in loader:
        with mixed_precision(device):
            counts[0] += (model(images).argmax(1) == labels).sum()
        counts[1] += len(labels)
    if distributed.is_initialized():
        distributed.all_reduce(counts)
    model.train()
    return (counts[0] / counts[1]).item()


def main(args):
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if ranks > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)

    train, val = cachecomp.open(f"{args.cache}/train"), cachecomp.open(f"{args.cache}/val")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    delivery = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    sampler = DistributedSampler(train, ranks, rank)
    loader = cachecomp.DataLoader(train, args.batch_size, sampler=sampler, drop_last=True, **delivery)
    val_loader = cachecomp.DataLoader(val, args.batch_size, sampler=range(rank, len(val), ranks), **delivery)

    model = torchvision.models.get_model(args.model, num_classes=len(train.classes))
    model.to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 0.1 * args.batch_size * ranks / 256, 0.9, weight_decay=1e-4)
    steps = args.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(20 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)
    )

    # One rank's loader state serves all ranks: each takes its own share of the same epoch.
    parts = {"model": model, "optimiser": optimiser, "schedule": schedule, "loader": loader}
    first_epoch = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu")
        first_epoch = saved["epoch"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    def save(epoch):
        if rank == 0:
            partial = args.checkpoint.with_suffix(".partial")
            torch.save({"epoch": epoch} | {name: part.state_dict() for name, part in parts.items()}, partial)
            partial.replace(args.checkpoint)

    network = DistributedDataParallel(model) if ranks > 1 else model
    for epoch in range(first_epoch, args.epochs):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            with mixed_precision(device):
                loss = torch.nn.functional.cross_entropy(network(images), labels, label_smoothing=0.1)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            if schedule.last_epoch == args.max_steps:
                return save(epoch)
            if schedule.last_epoch % args.save_every == 0:
                save(epoch)
        top1 = accuracy(model, val_loader, device)
        save(epoch + 1)
        if rank == 0:
            print(f"epoch {epoch + 1}: top-1 {top1:.2%}", flush=True)


if __name__ == "__main__":
    main(arguments())
    if distributed.is_initialized():
        distributed.destroy_process_group()
