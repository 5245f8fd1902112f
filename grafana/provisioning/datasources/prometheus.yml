apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      # Grafana derives $__rate_interval from this, so it must equal scrape_interval.
      timeInterval: 5s
