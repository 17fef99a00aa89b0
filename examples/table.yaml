# Numbers and categories, here from Kaggle's Titanic table. Batches are [facts, kinds, survived].
output: cache/titanic
fields:
  facts: {type: number, columns: [age, fare, sibsp, parch], missing: median, standardize: true}
  kinds: {type: category, columns: [sex, pclass, embarked]}
  survived: {type: label, column: survived}
sample: [facts, kinds, survived]
splits:
  train: {csv: data/titanic.csv, part: [0, 0.8]}
  val: {csv: data/titanic.csv, part: [0.8, 1]}
