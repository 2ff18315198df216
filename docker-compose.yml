# Temporal on PostgreSQL, its web UI, two workers and the dashboard. See docs/operations.md.

x-admin-tools: &admin-tools
  image: temporalio/admin-tools:${TEMPORAL_VERSION:-1.32.0}
  entrypoint: ["/bin/sh", "/setup.sh"]
  volumes:
    - ./docker/setup.sh:/setup.sh:ro

services:
  postgres:
    image: postgres:16
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:-temporal}
    volumes:
      - postgres-data:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the image's first start runs a temporary server on the socket alone.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=temporal"]
      interval: 2s
      retries: 60

  schema:
    <<: *admin-tools
    command: ["schema"]
    environment:
      SQL_PASSWORD: *password
    depends_on:
      postgres:
        condition: service_healthy

  temporal:
    image: temporalio/server:${TEMPORAL_VERSION:-1.32.0}
    restart: unless-stopped
    environment:
      DB: postgres12
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: *password
      BIND_ON_IP: 0.0.0.0 # inside the container
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/dynamic.yaml
    volumes:
      - ./docker/dynamic.yaml:/etc/temporal/dynamic.yaml:ro
    ports:
      - "127.0.0.1:7233:7233"
    depends_on:
      schema:
        condition: service_completed_successfully

  namespace:
    <<: *admin-tools
    command: ["namespace"]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    depends_on:
      - temporal

  ui:
    image: temporalio/ui:${TEMPORAL_UI_VERSION:-2.54.1}
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports:
      - "127.0.0.1:8233:8080"
    depends_on:
      - temporal

  worker:
    build: .
    restart: unless-stopped
    deploy:
      replicas: 2
    # Longer than any preset's submit with its upload, up to a max_tokens of 40,000, so none is cut off.
    stop_grace_period: 25m
    environment:
      - TEMPORAL_ADDRESS=temporal:7233
      # Name each variable that holds a provider's key. Its value comes from your shell or .env.
      # - ACME_KEY
      # Likewise each that a webhook's url_env or secret_env names.
      # - HOOK_SECRET
    volumes:
      - ${SLUICEGATE_APP:-./docker/app}:/app:ro
      - storage:/storage
    depends_on:
      namespace:
        condition: service_completed_successfully

  web:
    build: .
    command: ["serve", "--host", "0.0.0.0"] # inside the container
    restart: unless-stopped
    stop_grace_period: 15s
    environment:
      - TEMPORAL_ADDRESS=temporal:7233
      # Without a token from your shell or .env, `docker compose logs web` shows one.
      - SLUICEGATE_TOKEN
      - SLUICEGATE_READ_TOKEN
      # It calls for help when no worker runs, so name the variables of `attention` webhooks too.
      # - CHAT_URL
    volumes:
      - ${SLUICEGATE_APP:-./docker/app}:/app:ro
      - storage:/storage
    ports:
      - "127.0.0.1:8240:8240"
    depends_on:
      namespace:
        condition: service_completed_successfully

volumes:
  postgres-data:
  # Results' files and uploads. /app is read-only, so sluicegate.toml needs storage = "/storage".
  storage:
