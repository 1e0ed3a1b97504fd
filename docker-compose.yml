#   docker compose up                                   # the API at http://127.0.0.1:8000
#   docker compose up --scale worker=3
#   docker compose --profile gpu up --scale worker=0
#   TOKENMILL_ENGINE=vllm docker compose --profile vllm up --scale worker=0
#   docker compose --profile monitoring up              # Grafana at http://127.0.0.1:3000
#
# A variable with no value here takes it from your shell or from .env. See docs/deployment.md.

name: tokenmill

x-environment: &environment
  TOKENMILL_REDIS_URL: redis://redis:6379
  TOKENMILL_MODEL:
  TOKENMILL_MAX_MODEL_LEN:
  TOKENMILL_LOGITS_PROCESSOR:
  TOKENMILL_LOG_LEVEL:
  TOKENMILL_LOG_FORMAT:
  TOKENMILL_OTLP_ENDPOINT:
  HF_TOKEN:

x-submitter-environment: &submitter-environment
  <<: *environment
  TOKENMILL_ENGINE:
  TOKENMILL_FILES_URL:
  TOKENMILL_WEBHOOKS:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:

x-process: &process
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [default, store]
  depends_on:
    redis: {condition: service_healthy}

x-submitter: &submitter
  <<: *process
  build: {context: ., dockerfile: ops/Dockerfile, target: api}
  volumes: ["cache:/cache", "files:/data"]

x-worker: &worker
  <<: *process
  # --finish-seconds, for jobs whose weights no other worker has, and 30 s to stop.
  stop_grace_period: 330s
  volumes: ["cache:/cache"]
  environment:
    <<: *environment
    TOKENMILL_THREADS:
    TOKENMILL_MAX_BATCH:
    TOKENMILL_KV_CACHE_TOKENS:
    TOKENMILL_GPU_MEMORY_UTILIZATION:
    TOKENMILL_QUANTIZE:
    TOKENMILL_SPECULATE:
    TOKENMILL_CONTINUE_ACROSS_WEIGHTS:

services:
  redis:
    image: valkey/valkey:9.1
    command:
      - valkey-server
      - --dir
      - /data
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --save
      - ""
      - --maxmemory
      - ${REDIS_MAXMEMORY:-2gb}
      - --maxmemory-policy
      - noeviction
      # It has no password, and no network but the private one.
      - --protected-mode
      - "no"
    restart: unless-stopped
    networks: [store]
    volumes: ["redis:/data"]
    healthcheck:
      test: valkey-cli ping | grep -q PONG
      interval: 2s
      start_period: 5m

  api:
    <<: *submitter
    # The later flag wins: once API_ADDRESS is set, the front end does not start without keys.
    command: api --host=0.0.0.0 --port=8000 --allow-anonymous ${API_ADDRESS:+--no-allow-anonymous}
    ports: ["${API_ADDRESS:-127.0.0.1}:${API_PORT:-8000}:8000"]
    environment:
      <<: *submitter-environment
      TOKENMILL_API_KEYS:
      TOKENMILL_ADMIN_KEYS:
      TOKENMILL_TENANT_MAX_QUEUED_JOBS:
      TOKENMILL_TENANT_TOKENS_PER_MINUTE:
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/ready")
      interval: 10s
      timeout: 10s
      start_period: 5m

  chores:
    <<: *submitter
    command: chores
    # A batch's results are sorted in /tmp, which as a tmpfs would hold them all in memory.
    tmpfs: []
    volumes: ["cache:/cache", "files:/data", "scratch:/tmp"]
    environment: *submitter-environment

  worker:
    <<: *worker
    build:
      context: .
      dockerfile: ops/Dockerfile
      target: worker
      args: [TORCH_INDEX_URL]
    command: worker --device=cpu --metrics-port=9100

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      dockerfile: ops/Dockerfile
      target: gpu-worker
      args: [GPU_TORCH_INDEX_URL]
    command: worker --device=cuda --metrics-port=9100
    networks: &worker-networks
      default: {aliases: [worker]} # the name under which Prometheus finds workers
      store:
    deploy: &one-gpu
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${GPU_ID:-0}"], capabilities: [gpu]}

  vllm:
    image: vllm/vllm-openai:v0.36.0
    profiles: [vllm]
    restart: unless-stopped
    # vLLM cannot read NAME=SOURCE@REVISION, so the script takes it apart.
    entrypoint:
      - sh
      - -c
      - |
        source=$${TOKENMILL_MODEL#*=}
        case $$source in *@*) set -- --revision="$${source#*@}" "$$@" ;; esac
        exec vllm serve "$${source%%@*}" "$$@"
      - sh
    # Not loopback: a worker that shared its network would be cut off whenever vLLM restarts.
    command: >-
      --host=0.0.0.0 --port=8000 --enable-prompt-tokens-details --disable-uvicorn-access-log
      --structured-outputs-config.backend=guidance
      --max-num-seqs=${TOKENMILL_MAX_BATCH:-256}
      ${TOKENMILL_MAX_MODEL_LEN:+--max-model-len=$TOKENMILL_MAX_MODEL_LEN}
      ${VLLM_ARGS:-}
    environment:
      TOKENMILL_MODEL: ${TOKENMILL_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      VLLM_API_KEY: ${TOKENMILL_ENGINE_API_KEY:-}
      HF_TOKEN:
    networks: [engine]
    # Not `cache`: it runs as root, and the others could not write beside its files.
    volumes: ["vllm:/root/.cache"]
    shm_size: 8gb
    security_opt: ["no-new-privileges:true"]
    deploy: *one-gpu
    healthcheck:
      # /health still answers while the engine hangs.
      test:
        - CMD
        - python3
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/health_generate")
      interval: 30s
      timeout: 25s
      start_period: 30m

  vllm-worker:
    <<: *worker
    profiles: [vllm]
    build: {context: ., dockerfile: ops/Dockerfile, target: api}
    command: worker --engine=vllm --engine-url=http://vllm:8000 --metrics-port=9100
    environment:
      <<: *environment
      TOKENMILL_ENGINE_API_KEY:
      TOKENMILL_MAX_BATCH: ${TOKENMILL_MAX_BATCH:-256}
      TOKENMILL_KV_CACHE_TOKENS:
      TOKENMILL_CONTINUE_ACROSS_WEIGHTS:
    networks:
      <<: *worker-networks
      engine:
    depends_on:
      redis: {condition: service_healthy}
      # So that vLLM stops after the worker, which needs it to finish its jobs.
      vllm: {condition: service_started}

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./ops/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./ops/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./ops/monitoring/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./ops/monitoring/grafana/dashboards:/var/lib/grafana/dashboards:ro
      - grafana:/var/lib/grafana

networks:
  store: {internal: true}
  engine: # not internal, since vLLM downloads its model

volumes:
  cache:
  files:
  grafana:
  prometheus:
  redis:
  scratch:
  vllm:
