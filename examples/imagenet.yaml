# ImageNet with torchvision's classic recipe. Paths are relative to this file.
output: cache/imagenet
format: npy
splits:
  train:
    imagefolder: data/imagenet/train
    # The first step is random, so images are stored decoded at their own sizes: about 750 GB.
    # To store about 340 GB, at some loss of detail in small crops:
    # max_short_side: 256
    transforms:
      - RandomResizedCrop: {size: 224}
      - RandomHorizontalFlip
      - ToTensor
      - Normalize: &imagenet {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  val:
    # It needs a folder for each class, as for torchvision's ImageFolder. Stored as 224x224 crops: 7.5 GB.
    imagefolder: data/imagenet/val
    transforms:
      - Resize: {size: 256}
      - CenterCrop: {size: 224}
      - ToTensor
      - Normalize: *imagenet
