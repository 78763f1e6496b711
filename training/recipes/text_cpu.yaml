# nanoGPT's CPU setting, with 0.87M parameters: a few minutes on a CPU.
#   tricore train --config training/recipes/text_cpu.yaml --text input.txt
model:
  hidden_size: 128
  num_hidden_layers: 4
  num_heads: 4
  tie_word_embeddings: true
  text_init: true
  gate_gain: 1.0
context: 64
batch_size: 12
steps: 2000
optimizer: muon
learning_rate: 0.012
output_dir: runs/text_cpu
