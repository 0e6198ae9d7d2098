# A Prometheus rule file; the chart wraps it in a PrometheusRule. Nothing here is critical, since the runtime
# falls back to the registry.
groups:
  - name: nearpull
    rules:
      - alert: NearpullDown
        expr: up{job=~".*nearpull.*"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: nearpull on {{ $labels.instance }} does not answer, so that node pulls uncached.
      - alert: NearpullIgnoredByRuntime
        expr: nearpull_runtime_configured == 0 unless nearpull_bypass == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The runtime on {{ $labels.instance }} does not use nearpull. `nearpull doctor` says why.
      - alert: NearpullSwitchedOff
        expr: count(nearpull_bypass == 1)
        for: 6h
        labels: {severity: info}
        annotations:
          summary: The off switch has been on for 6 hours, on {{ $value }} of the nodes.
      - alert: NearpullFailingRequests
        expr: |
          sum by (instance) (rate(nearpull_errors_total{code=~"429|5.."}[10m]))
            > sum by (instance) (rate(nearpull_first_byte_seconds_count[10m])) / 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.instance }}, more than one request fails for ten that succeed. See `nearpull status`.
      - alert: NearpullServingStale
        expr: sum by (registry) (rate(nearpull_requests_total{outcome="stale"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.registry }} fails or is slow, so tags that have moved there may not show."
      - alert: NearpullRateLimitLow
        expr: min by (registry) (nearpull_rate_limit_remaining / nearpull_rate_limit) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Under a tenth of the quota at {{ $labels.registry }} is left. Give the nodes a login.
      - alert: NearpullWrongDigest
        # A registry's series starts with its first pull, and increase() would miss what that one brought.
        expr: |
          increase(nearpull_digest_mismatches_total[1h]) > 0
            or (nearpull_digest_mismatches_total > 0 unless nearpull_digest_mismatches_total offset 1h)
        labels: {severity: warning}
        annotations:
          summary: Content of {{ $labels.registry }} reached {{ $labels.instance }} with the wrong digest.
      - alert: NearpullDamagedFiles
        expr: increase(nearpull_damaged_blobs_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Stored blobs on {{ $labels.instance }} were found damaged. Check its disk.
      - alert: NearpullDiskShort
        expr: nearpull_cache_limit_bytes < nearpull_cache_max_bytes / 2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The disk of {{ $labels.instance }} leaves the cache less than half of its size.
      - alert: NearpullNotCaching
        expr: increase(nearpull_disk_errors_total[30m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Blobs on {{ $labels.instance }} keep passing through uncached. Its log says why.
      - alert: NearpullOverloaded
        expr: rate(nearpull_refusals_total{reason=~"connections|descriptors|overload"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: nearpull on {{ $labels.instance }} turns clients away ({{ $labels.reason }}).
      - alert: NearpullWarmFailing
        expr: count(nearpull_warm_images{state="failing"} > 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A listed image cannot be warmed on {{ $value }} of the nodes. Their NearpullReady condition names it.
      - alert: NearpullKeptImageDeleted
        expr: count(nearpull_kept_images_deleted > 0)
        labels: {severity: warning}
        annotations:
          summary: Pods on {{ $value }} of the nodes start from a kept image that its registry no longer has. `nearpull ls` names it.
      - alert: NearpullBucketFailing
        expr: count(min by (instance) (nearpull_bucket_up) == 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The bucket cannot be read or written on {{ $value }} of the nodes. `nearpull doctor` names the cause.
      - alert: NearpullPeersUnreachable
        # A node counts itself as up.
        expr: (nearpull_peers{state="down"} > 0) >= ignoring (state) nearpull_peers{state="up"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach most of its peers. Check the firewall between nodes."
      - alert: NearpullPeerCertificateExpiring
        expr: min(nearpull_peer_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The peers' certificate is missing or ends within a week. Read the guard's log.
