# For `promtool test rules`. Each alert fires at one time and is silent at another, beside series that must not fire it.
rule_files: [../../config/helm/nearpull/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="nearpull/nearpull", instance="a"}', values: 0x60}
      - {series: 'up{job="nearpull/nearpull", instance="b"}', values: 0x5 1x55}
      - {series: 'up{job="other", instance="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: NearpullDown, eval_time: 9m}
      - alertname: NearpullDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, job: nearpull/nearpull}
            exp_annotations:
              summary: nearpull on a does not answer, so that node pulls uncached.
  - interval: 1m
    input_series:
      - {series: 'nearpull_runtime_configured{instance="a"}', values: 0x60}
      - {series: 'nearpull_bypass{instance="a"}', values: 0x60}
      - {series: 'nearpull_runtime_configured{instance="b"}', values: 0x60}
      - {series: 'nearpull_bypass{instance="b"}', values: 1x60}
    alert_rule_test:
      - {alertname: NearpullIgnoredByRuntime, eval_time: 14m}
      - alertname: NearpullIgnoredByRuntime
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The runtime on a does not use nearpull. `nearpull doctor` says why.
  - interval: 1m
    input_series:
      - {series: 'nearpull_bypass{instance="a"}', values: 1x400}
      - {series: 'nearpull_bypass{instance="b"}', values: 0x400}
    alert_rule_test:
      - {alertname: NearpullSwitchedOff, eval_time: 5h}
      - alertname: NearpullSwitchedOff
        eval_time: 6h1m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: The off switch has been on for 6 hours, on 1 of the nodes.
  - interval: 1m
    input_series:
      - {series: 'nearpull_errors_total{instance="a", code="502"}', values: 0+2x60}
      - {series: 'nearpull_first_byte_seconds_count{instance="a", cache="hit"}', values: 0+10x60}
      - {series: 'nearpull_errors_total{instance="b", code="401"}', values: 0+10x60}
      - {series: 'nearpull_errors_total{instance="b", code="502"}', values: 0+1x60}
      - {series: 'nearpull_first_byte_seconds_count{instance="b", cache="hit"}', values: 0+20x60}
    alert_rule_test:
      - {alertname: NearpullFailingRequests, eval_time: 10m}
      - alertname: NearpullFailingRequests
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: On a, more than one request fails for ten that succeed. See `nearpull status`.
  - interval: 1m
    input_series:
      - {series: 'nearpull_requests_total{registry="a.example", outcome="stale"}', values: 0+1x60}
      - {series: 'nearpull_requests_total{registry="b.example", outcome="stale"}', values: 0 1x59}
    alert_rule_test:
      - {alertname: NearpullServingStale, eval_time: 20m}
      - alertname: NearpullServingStale
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, registry: a.example}
            exp_annotations:
              summary: a.example fails or is slow, so tags that have moved there may not show.
  - interval: 1m
    input_series:
      - {series: 'nearpull_rate_limit{registry="docker.io"}', values: 100x60}
      - {series: 'nearpull_rate_limit_remaining{registry="docker.io"}', values: 30-1x30}
    alert_rule_test:
      - {alertname: NearpullRateLimitLow, eval_time: 20m}
      - alertname: NearpullRateLimitLow
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, registry: docker.io}
            exp_annotations:
              summary: Under a tenth of the quota at docker.io is left. Give the nodes a login.
  - interval: 1m
    input_series:
      - {series: 'nearpull_digest_mismatches_total{instance="a", registry="a.example"}', values: _x10 1x100}
    alert_rule_test:
      - {alertname: NearpullWrongDigest, eval_time: 90m}
      - alertname: NearpullWrongDigest
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, registry: a.example}
            exp_annotations:
              summary: Content of a.example reached a with the wrong digest.
  - interval: 1m
    input_series:
      - {series: 'nearpull_digest_mismatches_total{instance="a", registry="a.example"}', values: 0x90 1x30}
    alert_rule_test:
      - {alertname: NearpullWrongDigest, eval_time: 85m}
      - alertname: NearpullWrongDigest
        eval_time: 95m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, registry: a.example}
            exp_annotations:
              summary: Content of a.example reached a with the wrong digest.
  - interval: 1m
    input_series:
      - {series: 'nearpull_damaged_blobs_total{instance="a"}', values: 0x10 1x100}
    alert_rule_test:
      - {alertname: NearpullDamagedFiles, eval_time: 90m}
      - alertname: NearpullDamagedFiles
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Stored blobs on a were found damaged. Check its disk.
  - interval: 1m
    input_series:
      - {series: 'nearpull_cache_limit_bytes{instance="a"}', values: 40x60}
      - {series: 'nearpull_cache_max_bytes{instance="a"}', values: 100x60}
      - {series: 'nearpull_cache_limit_bytes{instance="b"}', values: 60x60}
      - {series: 'nearpull_cache_max_bytes{instance="b"}', values: 100x60}
    alert_rule_test:
      - {alertname: NearpullDiskShort, eval_time: 29m}
      - alertname: NearpullDiskShort
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations:
              summary: The disk of a leaves the cache less than half of its size.
  - interval: 1m
    input_series:
      - {series: 'nearpull_disk_errors_total{instance="a"}', values: 0+1x90}
      - {series: 'nearpull_disk_errors_total{instance="b"}', values: 0 5x89}
    alert_rule_test:
      - {alertname: NearpullNotCaching, eval_time: 50m}
      - alertname: NearpullNotCaching
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Blobs on a keep passing through uncached. Its log says why.
  - interval: 1m
    input_series:
      - {series: 'nearpull_refusals_total{instance="a", reason="overload"}', values: 0+1x60}
      - {series: 'nearpull_refusals_total{instance="a", reason="bypass"}', values: 0+1x60}
    alert_rule_test:
      - {alertname: NearpullOverloaded, eval_time: 9m}
      - alertname: NearpullOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: overload}
            exp_annotations:
              summary: nearpull on a turns clients away (overload).
  - interval: 1m
    input_series:
      - {series: 'nearpull_warm_images{instance="a", state="failing"}', values: 3x60}
      - {series: 'nearpull_warm_images{instance="b", state="warming"}', values: 3x60}
    alert_rule_test:
      - {alertname: NearpullWarmFailing, eval_time: 29m}
      - alertname: NearpullWarmFailing
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A listed image cannot be warmed on 1 of the nodes. Their NearpullReady condition names it.
  - interval: 1m
    input_series:
      - {series: 'nearpull_kept_images_deleted{instance="a"}', values: 0x5 2x5}
      - {series: 'nearpull_kept_images_deleted{instance="b"}', values: 0x11}
    alert_rule_test:
      - {alertname: NearpullKeptImageDeleted, eval_time: 4m}
      - alertname: NearpullKeptImageDeleted
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Pods on 1 of the nodes start from a kept image that its registry no longer has. `nearpull ls` names it.
  - interval: 1m
    input_series:
      - {series: 'nearpull_bucket_up{instance="a", operation="read"}', values: 0x60}
      - {series: 'nearpull_bucket_up{instance="a", operation="write"}', values: 0x60}
      - {series: 'nearpull_bucket_up{instance="b", operation="read"}', values: 1x60}
      - {series: 'nearpull_bucket_up{instance="b", operation="write"}', values: 0x10 1x50}
    alert_rule_test:
      - {alertname: NearpullBucketFailing, eval_time: 20m}
      - alertname: NearpullBucketFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The bucket cannot be read or written on 1 of the nodes. `nearpull doctor` names the cause.
  - interval: 1m
    input_series:
      - {series: 'nearpull_peers{instance="a", state="down"}', values: 5x60}
      - {series: 'nearpull_peers{instance="a", state="up"}', values: 5x60}
      - {series: 'nearpull_peers{instance="b", state="down"}', values: 1x60}
      - {series: 'nearpull_peers{instance="b", state="up"}', values: 4x60}
    alert_rule_test:
      - {alertname: NearpullPeersUnreachable, eval_time: 29m}
      - alertname: NearpullPeersUnreachable
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a cannot reach most of its peers. Check the firewall between nodes.
  - interval: 1m
    input_series:
      - {series: 'nearpull_peer_certificate_expiry_timestamp_seconds{instance="a"}', values: 608400x180}
    alert_rule_test:
      - {alertname: NearpullPeerCertificateExpiring, eval_time: 90m}
      - alertname: NearpullPeerCertificateExpiring
        eval_time: 130m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The peers' certificate is missing or ends within a week. Read the guard's log.
