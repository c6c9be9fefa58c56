# rollfarm run examples/harbor/job.yaml --out out
name: harbor
tasks: {from: tasks}   # one Harbor task, or a folder of them
agent: oracle          # runs solution/solve.sh; nop earns 0
# A Harbor task wants the public network unless it says otherwise. To run it without, write `network: none`.
environment:
  network: {allow: ["*"]}
