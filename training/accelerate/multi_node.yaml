# DDP over several machines that share the output folder. Run it on each, with --machine_rank and --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16 # over all the machines
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
