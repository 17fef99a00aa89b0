# Any torch dataset, from a class or a function that makes it. Paths in `args` are the dataset's own business.
output: cache/cifar10
splits:
  train:
    dataset: torchvision.datasets:CIFAR10
    args: {root: data, train: true}
    transforms:
      - RandomCrop: {size: 32, padding: 4}
      - RandomHorizontalFlip
      - ToTensor
      - Normalize: {mean: [0.491, 0.482, 0.447], std: [0.247, 0.243, 0.262]}
