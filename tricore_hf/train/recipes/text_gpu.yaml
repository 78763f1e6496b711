# 3.4M parameters on 82M bytes: minutes on one GPU.
#   tricore train --config text_gpu --text books.txt
model:
  hidden_size: 256
  num_hidden_layers: 4
  num_heads: 4
  max_loops: 0
  lookback: true
  gated_mlp: true
  tie_word_embeddings: true
  text_init: true
  gate_gain: 1.0
  fast_decay_init: 4.5
context: 512
batch_size: 32
steps: 5000
optimizer: muon
learning_rate: 0.003
mixed_precision: bf16
output_dir: runs/text_gpu
