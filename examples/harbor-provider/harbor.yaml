# Harbor's own runner, with its sandboxes on a farm. From the repository's root:
#   harbor run --config examples/harbor-provider/harbor.yaml
environment:
  import_path: rollfarm.harbor:RollfarmEnvironment
agents:
  - name: oracle
tasks:
  - path: examples/harbor/tasks/greeter
jobs_dir: out/harbor
