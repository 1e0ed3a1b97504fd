# Scrapes the services of docker-compose.yml.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tokenmill-api
    static_configs:
      - targets: ["api:8000"]

  # Compose's DNS gives an address for each replica, so scaling needs no change here.
  - job_name: tokenmill-worker
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 9100
        refresh_interval: 10s
