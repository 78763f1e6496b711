# GPT-2 with the size, data and budget of text_cpu.yaml.
model:
  architecture: gpt2
  mlp_ratio: 4.25
  hidden_size: 128
  num_hidden_layers: 4
  num_heads: 4
  tie_word_embeddings: true
context: 64
batch_size: 12
steps: 2000
optimizer: muon
learning_rate: 0.012
output_dir: runs/text_cpu_gpt2
