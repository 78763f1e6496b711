# Sixteen hops in one layer. Errors add up over the hops, so the one head is as large as the vocabulary of 288 ids, and
# gives each an address that hardly overlaps another.
track: eight_hop
task: {hops: 16}
model:
  hidden_size: 288
  num_heads: 1
  max_loops: 15
  orthogonal_init: true
  readout_init: 300.0
  gate_gain: 1.0
  trace_gate_init: 3.0
batch_size: 16
steps: 120
optimizer: muon
output_dir: runs/sixteen_hop
