version: 1
name: train
on: aws-batch
queue: pt_r2p-gpu_cluster-*
retries: 1
timeout: 12h
pending_timeout: 10m
grace: 30
role:
  - name: trainer
    replicas: 4
    image: registry.example.com/trainer:1.4
    command: [python, train.py, --lr, 3e-4]
    workdir: /app
    env:
      WANDB_MODE: offline
      EPOCHS: 10
      FAST: true
    secret_env: [HF_TOKEN]
    resources: {cpus: 96, memory: 1000 gi, gpus: 8, devices: {efa: 4}}
    mounts:
      - {source: datasets, target: /data, read_only: true}
aws-batch:
  share_id: research
