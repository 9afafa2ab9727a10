version: 1
name: train
on: kubernetes
queue: gpu-*
retries: 1
timeout: 12h
pending_timeout: 10m
grace: 30
role:
- name: trainer
  replicas: 4
  image: registry.example.com/trainer:1.4
  command:
  - python
  - train.py
  - --epochs
  - 10
  workdir: /app
  env:
    WANDB_MODE: offline
    FAST: true
  secret_env:
  - HF_TOKEN
  mounts:
  - source: datasets
    target: /data
    read_only: true
  resources:
    cpus: 95.5
    memory: 1000GiB
    gpus: 8
    instance_type: p4d.24xlarge
    devices:
      efa: 4
- image: registry.example.com/monitor:2
  command:
  - monitor
slurm:
  queue: a100
  account: 12345
