global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: walrelay
    static_configs:
      - targets: ["walrelay:9432", "relay:9432"]
