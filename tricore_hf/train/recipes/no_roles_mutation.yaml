# The model learns for itself which tokens to write and which to pass over.
track: mutation
curriculum: [{nops: 0, rounds: 1}, {nops: 0}]
model:
  discover_roles: false
  hidden_size: 128
  num_heads: 2
  gate_gain: 1.0
  trace_gate_init: 1.0
  readout_init: 64.0
batch_size: 32
steps: 200
output_dir: runs/no_roles_mutation
