# Goes over compose.yaml: two servers on a NATS cluster, Temporal with PostgreSQL, and S3.
x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: rollfarm
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it to the output of openssl rand -hex 24}

x-server: &server
  command: [serve, --no-worker, --listen, "0.0.0.0:7433", --state, /var/lib/rollfarm-serve,
    --nats, "nats://nats-1:4222,nats://nats-2:4222,nats://nats-3:4222", --nats-replicas, "3",
    --temporal, "temporal:7233", --temporal-namespace, rollfarm,
    --results, "s3://rollfarm/results?endpoint=http://s3:8333"]
  environment: *s3-keys
  networks: [default, backend]
  depends_on:
    nats-1: {condition: service_started}
    nats-2: {condition: service_started}
    nats-3: {condition: service_started}
    temporal: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}

# NATS and Temporal ask for no login here, so workers are kept off their network.
x-backend: &backend
  networks: [backend]
  restart: unless-stopped

x-nats: &nats
  <<: *backend
  image: nats:2.12
  command: [--config, /etc/nats/cluster.conf]
  configs: [{source: nats, target: /etc/nats/cluster.conf}]

services:
  server: *server
  server-2:
    <<: *server
    extends: {file: compose.yaml, service: server}
    ports: !override ["127.0.0.1:7435:7433"]
    volumes: !override ["server-2:/var/lib/rollfarm-serve"]
  worker:
    environment:
      ROLLFARM_URL: http://server:7433,http://server-2:7433

  nats-1: {<<: *nats, environment: {NODE: nats-1}, volumes: ["nats-1:/data"]}
  nats-2: {<<: *nats, environment: {NODE: nats-2}, volumes: ["nats-2:/data"]}
  nats-3: {<<: *nats, environment: {NODE: nats-3}, volumes: ["nats-3:/data"]}

  postgres:
    <<: *backend
    image: postgres:16
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to the output of openssl rand -hex 24}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, temporal]
      interval: 5s
      start_period: 1m
  temporal:
    <<: *backend
    image: temporalio/auto-setup:1.29.1
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${POSTGRES_PASSWORD}
    healthcheck:
      test: [CMD, temporal, operator, cluster, health, --address, "temporal:7233"]
      interval: 5s
      start_period: 2m
    depends_on:
      postgres: {condition: service_healthy}

  s3:
    <<: *backend
    image: chrislusf/seaweedfs:4.18
    command: [server, -s3, -dir=/data, -ip=s3, -ip.bind=0.0.0.0, -master.telemetry=false, -master.volumeSizeLimitMB=1024, -volume.max=0]
    environment: *s3-keys
    volumes: ["s3:/data"]
  bucket:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, -c]
    command:
      - >-
        until printf 's3.bucket.create -name rollfarm\ns3.bucket.list\n' | weed shell -master=s3:9333 | grep -q 'rollfarm.*size';
        do sleep 2; done
    networks: [backend]
    depends_on: [s3]

configs:
  nats: {file: ./nats.conf}

networks:
  backend: {internal: true}

volumes:
  server-2:
  nats-1:
  nats-2:
  nats-3:
  postgres:
  s3:
