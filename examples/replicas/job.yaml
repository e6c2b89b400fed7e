# Four servers on two nodes behind a router. A benchmark measures them, and its end is the job's.
#   rankrun submit job.yaml
name: serving
workdir: .
vars: {REQUESTS: 200}
slurm: {gpus-per-node: 2}
procs_per_node: 1
roles:
  server:
    service: true
    nodes: 2
    replicas: 4
    gpus: 1
    ports: [http]
    command: [python, serving.py, serve, "{port.http}"]
    ready: {http: /health}
    alive: true
    restart: {max: 3} # each replica by itself
  router:
    service: true
    beside: server
    gpus: 0
    needs: [server]
    ports: [http]
    command: [python, serving.py, route, "{port.http}", "{server.each_url.http}"]
    ready: {http: /health}
  benchmark:
    beside: server
    gpus: 0
    needs: [router]
    command: [python, serving.py, measure, "{router.url.http}", "${REQUESTS}"]
