# GRPO with TRL: vLLM on one node, and the trainers on two others.
#   rankrun submit trl.yaml MODEL=Qwen/Qwen2.5-7B-Instruct
name: grpo
vars: {MODEL: Qwen/Qwen2.5-7B-Instruct, OUT: out}
slurm: {gpus-per-node: 8}
restart: {max: 3}
roles:
  server:
    service: true
    launcher: per-node # vLLM starts its own workers
    ports: [http]
    command: [trl, vllm-serve]
    args: {--model: "${MODEL}", --tensor_parallel_size: 4, --host: 0.0.0.0, --port: "{port.http}"}
    gpus: 4
    ready: {http: /health, timeout: 30m}
    alive: {every: 1m, failures: 5}
  trainer:
    nodes: 2
    needs: [server]
    ports: [weights] # where the server's workers join rank 0 for new weights
    command: [python, -m, trl.scripts.grpo]
    args:
      --model_name_or_path: ${MODEL}
      --dataset_name: trl-lib/DeepMath-103K
      --reward_funcs: accuracy_reward
      --output_dir: ${OUT}
      --use_vllm: true
      --vllm_mode: server
      --vllm_server_base_url: "{server.url.http}"
      --vllm_group_port: "{port.weights}"
      --resume_from_checkpoint: "{checkpoint}"
    checkpoints: {dir: "${OUT}", match: "checkpoint-*"}
    # The server keeps the process group of a trainer that has crashed.
    restart: {with: [server], hang_timeout: 30m}
