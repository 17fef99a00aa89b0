# A table of image ids with tags and folds, and a folder of unlabelled test images.
output: cache/photos
fields:
  photo: {type: image, column: id, root: data/photos, suffix: .jpg}
  tags: {type: multilabel, column: tags}
splits:
  train:
    csv: data/photos.csv
    where: {fold: [0, 1, 2, 3]}
    on_error: skip
    transforms: [{RandomResizedCrop: 224}, RandomHorizontalFlip, ToTensor]
  val:
    csv: data/photos.csv
    where: {fold: 4}
    transforms: &plain [{Resize: 256}, {CenterCrop: 224}, ToTensor]
  test:
    images: data/unlabelled  # `cache.paths` then names the file of each prediction.
    transforms: *plain
