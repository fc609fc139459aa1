groups:
  - name: farside
    rules:
      - alert: FarsideHubDown
        expr: absent(farside_leader == 1 and on (instance) farside_build_info{role="hub"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No hub holds the Lease, so no status is kept true. Sites keep running.
          action: farside doctor
      - alert: FarsideSitesUnreachable
        expr: sum(farside_objects{kind="Site", ready="Unknown"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sites are out of reach."
          action: farside status -A --state Unknown
      - alert: FarsideSitesInTrouble
        expr: sum by (reason) (farside_objects{kind="Site", reason=~"Blocked|Degraded"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sites are {{ $labels.reason }}."
          action: farside status -A --state Blocked,Degraded
      - alert: FarsideFunctionsFailing
        expr: sum(farside_objects{kind="NFDeployment", reason=~"NotReady|Failed|Stalled"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} network functions are failing."
          action: farside status -A --state NotReady,Failed,Stalled
      - alert: FarsideRolloutStopped
        expr: sum(farside_objects{kind="Rollout", reason="Stopped"}) > 0
        labels: {severity: warning}
        annotations:
          summary: A failure has stopped a rollout.
          action: farside rollout status -A
      - alert: FarsidePassesFailing
        expr: sum by (instance, kind) (rate(farside_passes_total{outcome=~"error|panic"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The controller of {{ $labels.kind }} keeps failing. Its log says why.
      - alert: FarsideProgramCrashing
        expr: increase(farside_program_exits_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.program }} keeps ending on {{ $labels.instance }}."
          action: farside site support-bundle SITE
      - alert: FarsideTelemetryDropped
        expr: rate(farside_collector_output_dropped_messages_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The output {{ $labels.output }} is too slow, and telemetry is being dropped.
          action: farside telemetry status -A
