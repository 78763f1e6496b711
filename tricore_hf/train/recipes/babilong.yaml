# Recall that lasts through long documents, for one CPU core. Give it --examples and --background.
# tricore-reader was trained with it, and with --background_splices 0.
train_tokenizer: 4096
model:
  num_hidden_layers: 4
  write_threshold: 0.05
  write_penalty: 0.02
  fixed_decay_layers: [0]
background_tokens: [0, 0, 0, 0, 0, 64, 64, 256, 256, 768, 768, 1536]
background_splices: 0.5
background_penalty: 1000
context: 2048
batch_size: 3
minutes: 55
schedule: hold
learning_rate: 0.003
warmup_fraction: 0.02
decay_fraction: 0.7
evaluations: 16
output_dir: runs/babilong
