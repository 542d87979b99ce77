# Prometheus alert rules for walroute. They expect a scrape job named `walroute`.
groups:
  - name: walroute
    rules:
      - alert: WalrouteDown
        expr: up{job="walroute"} == 0 or absent(up{job="walroute"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: walroute is not running, so its slot keeps WAL on the database's disk.
          description: "`walroute status` shows how much."

      - alert: WalrouteStalled
        expr: walroute_stalled_seconds > 120
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has written nothing for {{ $value | humanizeDuration }}."
          description: Its log names the server that it is waiting for.

      - alert: WalrouteLagging
        # A backfill counts as lag for as long as it takes.
        expr: walroute_route_lag_seconds > 60 unless ignoring(status) walroute_route_status{status="backfilling"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The route {{ $labels.route }} is {{ $value | humanizeDuration }} behind."
          description: A high walroute_bulk_duration_seconds or many retries point to the cluster.

      - alert: WalrouteRouteParked
        expr: walroute_route_status{status="parked"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The route {{ $labels.route }} is parked, and writes nothing."
          description: "`walroute status` shows the cause and the fix."

      - alert: WalrouteHasNotices
        expr: walroute_notices > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} notices."
          description: "`walroute status` shows each with its fix."

      - alert: WalrouteRetainsWal
        # Set it well under max_slot_wal_keep_size.
        expr: walroute_retained_wal_bytes > 10 * 1024 ^ 3
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The slot of {{ $labels.instance }} keeps {{ $value | humanize1024 }}B of WAL."
          description: The pipeline is behind, or a transaction has been open for long.

      - alert: WalrouteDeadLetters
        expr: increase(walroute_dead_letters_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Records of the route {{ $labels.route }} were set aside."
          description: "`walroute status` shows why, and `walroute dead-letters --retry` writes them again."
