# Scrapes Corral's gateways. Paths are relative to this file.
#
#   (umask 077; corral key prometheus --keys /path/to/keys.yaml --monitor > monitor.key)
#   prometheus --config.file=prometheus.yaml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: corral  # The alerts and the dashboard find the gateways by this name.
    authorization:
      credentials_file: monitor.key
    static_configs:
      # List every gateway, and not their load balancer: each counts only its own requests.
      - targets: ["127.0.0.1:8000"]
