# A primary and a relay under light load, with consumers, Prometheus and Grafana.
# docs/install.md describes the parts and the variables.

x-service: &service
  restart: unless-stopped
  logging:
    driver: json-file
    options: {max-size: 5m, max-file: "2"}

x-walrelay: &walrelay
  <<: *service
  build:
    context: .
    args: [RUST_IMAGE, RUNTIME_IMAGE]

x-postgres: &postgres
  <<: *service
  image: ${POSTGRES_IMAGE:-postgres:18.1-bookworm}
  user: postgres
  init: true
  entrypoint: [bash, /demo]

x-demo: &demo ./packaging/compose/demo:/demo:ro

x-passwords:
  - &admin-password ${ADMIN_PASSWORD:-demo-admin}
  - &writer-password ${WRITER_PASSWORD:-demo-writer}
  - &consumer-password ${CONSUMER_PASSWORD:-demo-consumer}
  - &postgres-password ${POSTGRES_PASSWORD:-demo-postgres}
  - &replicator-password ${REPLICATOR_PASSWORD:-demo-replicator}
  - &store-secret ${STORE_SECRET:-demo-store}

services:
  # A primary. Its commits wait for the archive.
  walrelay:
    <<: *walrelay
    entrypoint: [bash, /demo, primary]
    environment:
      WALRELAY_USERS_FILE: /var/lib/walrelay/users
      WALRELAY_SYNCHRONOUS_STANDBY_NAMES: archive
      WALRELAY_WAL_SENDER_TIMEOUT: 15s
      WALRELAY_MAX_WAL_SIZE: 256MB
      WRITER_PASSWORD: *writer-password
      CONSUMER_PASSWORD: *consumer-password
      PGUSER: admin
      PGPASSWORD: *admin-password
    volumes: [*demo, "walrelay:/var/lib/walrelay"]
    ports:
      - 127.0.0.1:${PRIMARY_PORT:-7432}:7432
      - 127.0.0.1:${PRIMARY_METRICS_PORT:-9432}:9432

  load:
    <<: *postgres
    command: [messages]
    environment: {PGHOST: walrelay, PGPORT: "7432", PGUSER: writer, PGPASSWORD: *writer-password}
    volumes: [*demo]
    depends_on: &after-walrelay
      walrelay: {condition: service_healthy}

  archive:
    <<: *postgres
    command: [archive, archive, --synchronous]
    environment: &consumer
      {PGHOST: walrelay, PGPORT: "7432", PGUSER: consumer, PGPASSWORD: *consumer-password}
    volumes: [*demo, "archive:/var/lib/postgresql"]
    depends_on: *after-walrelay

  changes:
    <<: *postgres
    command: [changes, changes]
    environment: *consumer
    volumes: [*demo]
    depends_on: *after-walrelay

  # A real PostgreSQL, and a relay of it.
  postgres:
    <<: *postgres
    command: [database]
    stop_signal: SIGINT
    environment: {POSTGRES_PASSWORD: *postgres-password, REPLICATOR_PASSWORD: *replicator-password}
    volumes: [*demo, "postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, -q, -h, 127.0.0.1]
      interval: 5s
      start_period: 60s

  pgbench:
    <<: *postgres
    command: [transfers]
    environment: {PGHOST: postgres, PGUSER: postgres, PGPASSWORD: *postgres-password}
    volumes: [*demo]
    depends_on: &after-postgres
      postgres: {condition: service_healthy}

  relay:
    <<: *walrelay
    environment:
      WALRELAY_UPSTREAM: host=postgres port=5432 dbname=postgres
      WALRELAY_WAL_SENDER_TIMEOUT: 15s
      WALRELAY_WAL_RECEIVER_TIMEOUT: 15s
      WALRELAY_MAX_WAL_SIZE: 256MB
      PGUSER: replicator
      PGPASSWORD: *replicator-password
      # The rest counts only if ARCHIVE_URL is set.
      WALRELAY_ARCHIVE_URL: ${ARCHIVE_URL:-}
      AWS_ENDPOINT_URL: http://store:8333
      AWS_ALLOW_HTTP: "true"
      AWS_ACCESS_KEY_ID: demo
      AWS_SECRET_ACCESS_KEY: *store-secret
    volumes: ["relay:/var/lib/walrelay"]
    ports:
      - 127.0.0.1:${RELAY_PORT:-7433}:7432
      - 127.0.0.1:${RELAY_METRICS_PORT:-9433}:9432
    depends_on: *after-postgres

  relay-archive:
    <<: *postgres
    command: [archive, relay_archive]
    environment: &relay-consumer
      {PGHOST: relay, PGPORT: "7432", PGUSER: replicator, PGPASSWORD: *replicator-password}
    volumes: [*demo, "relay-archive:/var/lib/postgresql"]
    depends_on: &after-relay
      relay: {condition: service_healthy}

  relay-changes:
    <<: *postgres
    command: [changes, relay_changes]
    environment: *relay-consumer
    volumes: [*demo]
    depends_on: *after-relay

  # An object store for the relay: ARCHIVE_URL=s3://walrelay/relay docker compose --profile store up
  store:
    <<: *service
    profiles: [store]
    image: ${STORE_IMAGE:-chrislusf/seaweedfs:4.18}
    init: true
    entrypoint: [sh, /store]
    environment: {AWS_ACCESS_KEY_ID: demo, AWS_SECRET_ACCESS_KEY: *store-secret}
    volumes: ["./packaging/compose/store:/store:ro", "store:/data"]

  prometheus:
    <<: *service
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=2d
    volumes: ["./grafana/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    healthcheck:
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 60s

  grafana:
    <<: *service
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.2.0}
    environment:
      GF_SECURITY_ADMIN_PASSWORD: *admin-password
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/walrelay.json
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    healthcheck:
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 60s
    depends_on:
      prometheus: {condition: service_healthy}

volumes:
  walrelay:
  archive:
  postgres:
  relay:
  relay-archive:
  store:
  prometheus:
  grafana:
