# Reinforcement learning: a generation server on one node, and DDP trainers on two others.
#   rankrun submit job.yaml MODEL=distilbert/distilgpt2
name: reinforce
workdir: .
vars: {MODEL: distilbert/distilgpt2, STEPS: 20}
restart: {max: 2}
roles:
  server:
    service: true
    procs_per_node: 1
    ports: [http]
    command: [python, serve.py, "${MODEL}", "{port.http}"]
    ready: {http: /health, timeout: 10m}
    alive: {every: 30s, failures: 3}
  trainer:
    nodes: 2
    needs: [server]
    command: [python, train.py, "${MODEL}", "{server.url.http}", "${STEPS}", "{run_dir}/policy.pt"]
    # A trainer that starts again has the first weights, so its server must have them too.
    restart: {with: [server], hang_timeout: 10m}
