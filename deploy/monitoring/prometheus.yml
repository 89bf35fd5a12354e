# prometheus --config.file=deploy/monitoring/prometheus.yml
# Paths are relative to this file. Point `files` at the `.targets` folder of your own runs folder.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
- alerts.yml

scrape_configs:
- job_name: rollcall
  file_sd_configs:
  - files: [../../runs/.targets/*.json]
    refresh_interval: 15s  # a shared filesystem does not tell of files that other nodes write
