# A server with embedded NATS and Temporal, and two workers. See ../README.md.
name: rollfarm

x-image: &image
  image: rollfarm
  build: {context: ../.., dockerfile: deploy/Dockerfile}

services:
  server:
    <<: *image
    command: [serve, --no-worker, --listen, "0.0.0.0:7433", --state, /var/lib/rollfarm-serve]
    user: "7433:7433"
    environment:
      ROLLFARM_HOME: /var/lib/rollfarm-serve
      ROLLFARM_ADMIN_TOKEN: ${ROLLFARM_ADMIN_TOKEN:?set it to the output of openssl rand -hex 24}
    # There is no TLS, so the port stays on this host.
    ports: ["127.0.0.1:7433:7433"]
    volumes: ["server:/var/lib/rollfarm-serve"]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:7433/healthz"]
      interval: 5s
      start_period: 2m
    restart: unless-stopped

  worker:
    <<: *image
    command: [worker, --drain, 10m, --metrics, "0.0.0.0:7434"]
    environment:
      ROLLFARM_URL: http://server:7433
      ROLLFARM_TOKEN: ${WORKER_TOKEN:-}
    # Sandboxes need namespaces, cgroups and /dev/kvm, and each worker a home that is no overlay.
    privileged: true
    volumes: [/var/lib/rollfarm]
    init: true
    stop_grace_period: 11m
    deploy: {replicas: 2}
    depends_on:
      server: {condition: service_healthy}
    restart: unless-stopped

volumes:
  server:
