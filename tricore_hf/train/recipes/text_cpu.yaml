# nanoGPT's CPU setting, with 0.87M parameters: a few minutes on a CPU.
#   tricore train --config text_cpu --text input.txt
model:
  hidden_size: 128
  num_hidden_layers: 4
  num_heads: 4
  max_loops: 0
  lookback: true
  gated_mlp: true
  tie_word_embeddings: true
  text_init: true
  gate_gain: 1.0
  fast_decay_init: [0.0, 1.0, 2.5, 4.5]  # one for each head: change it with num_heads
context: 64
batch_size: 12
steps: 2000
optimizer: muon
learning_rate: 0.006
output_dir: runs/text_cpu
