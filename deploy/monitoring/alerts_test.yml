rule_files: [alerts.yml]

tests:
  - name: a busy farm with passing faults raises none
    interval: 1m
    input_series:
      - {series: 'up{job="rollfarm-server"}', values: 1x30}
      - {series: 'up{job="rollfarm-worker"}', values: 1x10 0x5 1x15}
      - {series: 'rollfarm_scheduler_leading{instance="a"}', values: 1x30}
      - {series: 'rollfarm_scheduler_leading{instance="b"}', values: 0x30}
      - {series: 'rollfarm_jobs{state="running"}', values: 1x30}
      - {series: 'rollfarm_jobs{state="stalled"}', values: 0x10 1 1 0x18}
      - {series: 'rollfarm_jobs{state="unrunnable"}', values: 0x30}
      - {series: 'rollfarm_queue_depth', values: 5000x30}
      - {series: 'rollfarm_fleet_slots', values: 8x30}
      - {series: 'rollfarm_workers{state="ready"}', values: 2x30}
      - {series: 'rollfarm_workers{state="set_aside"}', values: 0x30}
      - {series: 'rollfarm_rows_total{status="scored"}', values: 0+1000x30}
      - {series: 'rollfarm_rows_total{status="error"}', values: 0+5x30}
      - {series: 'rollfarm_http_requests_total{code="200"}', values: 0+100x30}
      - {series: 'rollfarm_http_requests_total{code="503"}', values: 0+1x30}
      - {series: 'rollfarm_audit_errors_total', values: 3x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 30m
        exp_samples: []
  - name: a broken farm raises every alert
    interval: 1m
    input_series:
      - {series: 'up{job="rollfarm-server"}', values: 0x30}
      - {series: 'up{job="rollfarm-worker"}', values: 0x30}
      - {series: 'rollfarm_scheduler_leading{instance="a"}', values: 0x30}
      - {series: 'rollfarm_scheduler_leading{instance="b"}', values: 0x30}
      - {series: 'rollfarm_jobs{state="running"}', values: 1x30}
      - {series: 'rollfarm_jobs{state="stalled"}', values: 1x30}
      - {series: 'rollfarm_jobs{state="unrunnable"}', values: 1x30}
      - {series: 'rollfarm_queue_depth', values: 5000x30}
      - {series: 'rollfarm_fleet_slots', values: 0x30}
      - {series: 'rollfarm_workers{state="ready"}', values: 0x30}
      - {series: 'rollfarm_workers{state="set_aside"}', values: 1x30}
      - {series: 'rollfarm_rows_total{status="scored"}', values: 0+1000x30}
      - {series: 'rollfarm_rows_total{status="error"}', values: 0+20x30}
      - {series: 'rollfarm_http_requests_total{code="200"}', values: 0+100x30}
      - {series: 'rollfarm_http_requests_total{code="503"}', values: 0+10x30}
      - {series: 'rollfarm_audit_errors_total', values: 0+1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="RollfarmServerDown"}', value: 1}
          - {labels: '{alertname="RollfarmNoScheduler"}', value: 1}
          - {labels: '{alertname="RollfarmJobStalled"}', value: 1}
          - {labels: '{alertname="RollfarmNoWorkers"}', value: 1}
          - {labels: '{alertname="RollfarmJobUnrunnable"}', value: 1}
          - {labels: '{alertname="RollfarmWorkerDown"}', value: 1}
          - {labels: '{alertname="RollfarmWorkerSetAside"}', value: 1}
          - {labels: '{alertname="RollfarmErrorRows"}', value: 1}
          - {labels: '{alertname="RollfarmServerErrors"}', value: 1}
          - {labels: '{alertname="RollfarmAuditFailing"}', value: 1}
