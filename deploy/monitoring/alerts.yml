groups:
  - name: rollfarm
    rules:
      - alert: RollfarmServerDown
        expr: up{job="rollfarm-server"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A server does not answer, or refuses the scraper's token. Read its log.
      - alert: RollfarmNoScheduler
        expr: sum(rollfarm_scheduler_leading) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server hands out work. Check that the servers reach NATS.
      - alert: RollfarmJobStalled
        expr: sum(rollfarm_jobs{state="stalled"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A job cannot store its results. `rollfarm jobs` says why.
      - alert: RollfarmNoWorkers
        expr: sum(rollfarm_queue_depth) > 0 and sum(rollfarm_fleet_slots) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Rollouts wait, and no worker is ready. Read the workers' logs.
      - alert: RollfarmJobUnrunnable
        expr: sum(rollfarm_jobs{state="unrunnable"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No worker can run a job. `rollfarm jobs` says what it lacks.
      - alert: RollfarmWorkerDown
        expr: up{job="rollfarm-worker"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A worker does not answer. Its rollouts go to the others.
      - alert: RollfarmWorkerSetAside
        expr: sum(rollfarm_workers{state="set_aside"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A worker keeps failing. Run `rollfarm doctor` on it.
      - alert: RollfarmErrorRows
        expr: sum(rate(rollfarm_rows_total{status="error"}[10m])) / sum(rate(rollfarm_rows_total[10m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of rows have no reward. Read their `error` column, then use `rollfarm retry`.
      - alert: RollfarmServerErrors
        expr: sum(rate(rollfarm_http_requests_total{code=~"5.."}[5m])) / sum(rate(rollfarm_http_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests fail. Read the servers' logs.
      - alert: RollfarmAuditFailing
        expr: increase(rollfarm_audit_errors_total[10m]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A server cannot write its audit log. Check the disk of its state folder.
