# Images whose pixels are columns, as in the MNIST CSVs.
output: cache/digits
fields:
  image: {type: image, columns: "*", shape: [28, 28]}  # All other columns; or a pattern such as "pixel*".
  label: {type: label, column: label}
sample: [image, label]
splits:
  train:
    csv: data/mnist.csv
    transforms:
      - RandomAffine: {degrees: 10, translate: [0.1, 0.1]}
      - ToTensor
