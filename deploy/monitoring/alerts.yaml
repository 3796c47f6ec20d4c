# Alerts for one Corral fleet.
#
# Every gateway reports the whole fleet's workers and queues, so those gauges take max, not sum.
groups:
  - name: corral
    rules:
      - alert: CorralGatewayDown
        expr: up{job="corral"} == 0 or absent(up{job="corral"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape {{ or $labels.instance "any gateway" }}.
          remedy: >-
            Read the error on Prometheus' Targets page. After a 401, make a new monitor key, because
            this one has expired or was revoked. Otherwise read the gateway's log and start it again.

      # A model that loads on demand has no worker while it is idle, so having none is no fault.
      # Its requests wait, and are refused only if it fails to load.
      - alert: CorralModelWithoutWorker
        expr: >-
          sum(rate(corral_errors_total{code="model_unavailable"}[5m])) > 0
          and on () count(max by (model) (corral_workers) == 0)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            Requests are refused because their model has no worker. These have none:
            {{- range query "max by (model) (corral_workers) == 0" | sortByLabel "model" }}
            {{ .Labels.model }}{{ end }}
          remedy: >-
            Run `corral status`, which shows why a model failed to load, and which ones are only
            waiting to load on demand. Start a worker, or run `corral forget` for a retired model.

      # A stream that fails after its first token has the status 200, so codes are counted too.
      - alert: CorralHighErrorShare
        expr: >-
          sum(rate(corral_requests_total{route!~"/health|/ready|/metrics|/status", status=~"5.."}[5m]))
          / sum(rate(corral_requests_total{route!~"/health|/ready|/metrics|/status"}[5m])) > 0.05
          or
          sum(rate(corral_errors_total{code=~"worker_failed|internal_error"}[5m]))
          / sum(rate(corral_requests_total{route!~"/health|/ready|/metrics|/status"}[5m])) > 0.05
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail on the server's side."
          remedy: >-
            Find the code in the dashboard's errors, and its requests in the gateways' logs. For
            worker_failed, read the log of the worker that those lines name.

      # Loading on demand counts as waiting, but one load leaves the window before `for` ends.
      - alert: CorralSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
          sum by (model, le) (rate(corral_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over 5% of the requests for {{ $labels.model }} wait more than 10 s for a token.
          remedy: >-
            If its queue is long, add replicas. If not, look for long prompts that miss the prefix
            cache, and for keys that wait for their token quota.

      - alert: CorralLongQueue
        expr: max by (model) (corral_waiting) / max by (model) (corral_workers > 0) > 16
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanize }} sequences wait at each worker of {{ $labels.model }}."
          remedy: Add replicas, or give the busiest keys a quota.

      # One lost worker moves all its streams at once, which leaves the window before `for` ends.
      - alert: CorralManyResumes
        expr: sum(increase(corral_resumes_total[10m])) > 5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Answers keep moving to other workers, because their own are lost.
          remedy: >-
            Look in the workers' logs for crashes or a lack of memory, and check the network between
            gateways and workers. During a rollout, raise --drain-seconds.

      - alert: CorralDatabaseDown
        expr: corral_database_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The gateway {{ $labels.instance }} cannot reach its database.
          remedy: >-
            Read the cause in the gateway's log. Check that the server at --database runs, or for
            SQLite, that its disk has room and may be written.

      - alert: CorralClusterFileRefused
        expr: max(corral_cluster_file_errors) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The cluster file is not wholly in force.
          remedy: >-
            Run `corral status` with an operator's key, which shows the error. Mend the file and
            save it again.
