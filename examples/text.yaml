# Reviews with a label after a tab and no header, tokenised once. Needs the `text` extra.
output: cache/reviews
fields:
  # The tokenizer may also be a name on the Hugging Face Hub, such as google-bert/bert-base-uncased.
  tokens: {type: text, column: review, tokenizer: data/tokenizer.json, max_length: 128}
  label: {type: label, column: label}
splits:
  train: {csv: data/reviews.tsv, names: [review, label], part: [0, 0.9]}
  val: {csv: data/reviews.tsv, names: [review, label], part: [0.9, 1]}
