# The recipe of tricore-books: minutes on one GPU. `python -m training.books` gives it its text.
train_tokenizer: 4096
model:
  hidden_size: 256
  num_hidden_layers: 8
  num_heads: 4
context: 1024
batch_size: 64
steps: 10000
schedule: hold
warmup_fraction: 0.01
decay_fraction: 0.6
optimizer: muon
learning_rate: 0.003
beta2: 0.95
mixed_precision: bf16
compile: true
evaluations: 10
output_dir: runs/books
