# Scrape each deployment's workers as one job.
groups:
  - name: dejavox
    rules:
      - alert: DejavoxBlind
        expr: |
          max by (job) (max_over_time(dejavox_ready[1d]))
            unless max by (job) (dejavox_ready) == 1
          or absent(dejavox_ready)
        for: 5m
        labels: {severity: critical, cause: no-worker}
        annotations:
          summary: "The detector is blind: no worker is ready."

      - alert: DejavoxBlind
        expr: |
          time() - min by (job) (dejavox_last_progress_timestamp_seconds) > 120
            or max by (job) (dejavox_stage_stalled) == 1
        for: 3m
        labels: {severity: critical, cause: stalled}
        annotations:
          summary: "The detector is blind: a worker is getting nothing done."

      - alert: DejavoxBlind
        expr: |
          sum by (job) (increase(dejavox_records_total{outcome=~"rejected|unscorable"}[15m]))
            > 10 + sum by (job) (increase(dejavox_records_total{outcome="scored"}[15m]))
        for: 5m
        labels: {severity: critical, cause: unreadable}
        annotations:
          summary: "The detector is blind: it cannot check most queries. Run dejavox doctor."

      - alert: DejavoxBlind
        expr: max by (job) (dejavox_queries_topic_missing) == 1
        for: 1m
        labels: {severity: critical, cause: no-topic}
        annotations:
          summary: "The detector is blind: the queries topic is gone."

      # Lengthen this where an hour with no caller is normal.
      - alert: DejavoxBlind
        expr: sum by (job) (increase(dejavox_records_total{outcome="scored"}[1h])) == 0
        for: 15m
        labels: {severity: warning, cause: no-queries}
        annotations:
          summary: "The detector is blind: no query has been checked for an hour."

      - alert: DejavoxFallingBehind
        expr: |
          sum by (job, stage) (dejavox_lag_records) > 1000
            and sum by (job, stage) (deriv(dejavox_lag_records[10m])) >= 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.stage }} stage has a backlog that is not shrinking."

      - alert: DejavoxRestarting
        expr: sum by (job) (increase(dejavox_restarts_total[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "Workers keep starting again from their last commit. Their logs say why."

      - alert: DejavoxSettingsDiffer
        expr: count by (job) (count by (job, hash) (dejavox_shared_settings)) > 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Some workers have not been restarted since the shared settings changed."

      - alert: DejavoxUnauthenticRecords
        expr: sum by (job) (increase(dejavox_untrusted_records_total{cause="unauthentic"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Somebody without the secret has written to a private topic."

      - alert: DejavoxDistortionUnchecked
        expr: |
          sum by (job) (rate(dejavox_distortion_checks_total{outcome=~"unchecked|unknown speaker"}[15m]))
            > sum by (job) (rate(dejavox_distortion_checks_total[15m])) / 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Most queries get no one-shot check. Look at the speaker model and enrolment."
