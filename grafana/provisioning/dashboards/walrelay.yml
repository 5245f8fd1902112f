apiVersion: 1
providers:
  - name: walrelay
    type: file
    options:
      path: /etc/grafana/dashboards
