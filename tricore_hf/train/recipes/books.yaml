# The recipe of tricore-books: minutes on one GPU. `python -m training.books` gives it its text.
train_tokenizer: 4096
model:
  hidden_size: 256
  num_hidden_layers: 8
  num_heads: 4
context: 1024
batch_size: 64
steps: 3000
schedule: hold
warmup_fraction: 0.02
decay_fraction: 0.7
optimizer: muon
learning_rate: 0.004
beta2: 0.95
mixed_precision: bf16
compile: true
cuda_graph: true
evaluations: 0
output_dir: runs/books
