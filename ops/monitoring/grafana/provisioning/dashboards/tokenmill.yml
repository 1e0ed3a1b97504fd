apiVersion: 1
providers:
  - name: tokenmill
    type: file
    options:
      path: /var/lib/grafana/dashboards  # mount ops/monitoring/grafana/dashboards here
