# The alerts and the dashboard rely on these two job names.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: rollfarm-server
    scheme: https
    # From: rollfarm token create prometheus --role viewer
    authorization: {credentials_file: /etc/prometheus/rollfarm-token}
    static_configs:
      - targets: ["farm.example.org:7433"]
  - job_name: rollfarm-worker
    static_configs:
      - targets: ["worker-1.example.org:7434"]
