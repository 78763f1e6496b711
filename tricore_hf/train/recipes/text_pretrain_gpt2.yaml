# GPT-2 with the size, data and budget of text_pretrain.yaml.
text: HuggingFaceFW/fineweb-edu
text_config: sample-10BT
text_max_tokens: 2_650_000_000
validation_fraction: 0.002
tokenizer: openai-community/gpt2
model:
  architecture: gpt2
  hidden_size: 768
  num_hidden_layers: 12
  num_heads: 12
  tie_word_embeddings: true
context: 1024
batch_size: 256
gradient_accumulation_steps: 8
steps: 10000
optimizer: muon
learning_rate: 0.002
warmup_fraction: 0.02
beta2: 0.95
mixed_precision: bf16
compile: true
evaluations: 20
output_dir: runs/text_pretrain_gpt2
