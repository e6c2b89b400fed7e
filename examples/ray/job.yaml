# Ray on three nodes. The driver starts once all have joined, and its end is the job's.
#   rankrun submit job.yaml
name: ray
workdir: .
roles:
  driver:
    nodes: 3
    launcher:
      kind: ray
      options: [--num-cpus=2, --object-store-memory=100000000]
    command: [python, driver.py]
