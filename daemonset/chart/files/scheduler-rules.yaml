# Prometheus rules for the extender. Targets need the label job="numafit-scheduler".
# Only the leader's counters move. Standbys have the same gauges, so those are taken from the leader alone.
groups:
  - name: numafit-scheduler
    rules:
      - alert: NumafitNoScheduler
        expr: absent(numafit_scheduler_leader{job="numafit-scheduler"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No numafit scheduler is leading.
          description: >-
            New pods that name it stay Pending. Read the events of the scheduler's pods and the logs of both
            containers. If pods do get placed, Prometheus is not scraping the extender.

      - alert: NumafitBindsFailing
        expr: >-
          sum(rate(numafit_scheduler_binds_total{job="numafit-scheduler", result="failed"}[10m])) > 0
          unless sum(rate(numafit_scheduler_binds_total{job="numafit-scheduler", result!~"failed|declined"}[10m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The API server takes none of numafit's binds.
          description: >-
            Pods get a node and still stay Pending. The extender logs the API server's answer as "not bound".
            Look for a changed role, or a webhook on pods/binding.

      - alert: NumafitBoundPodsRefused
        expr: >-
          sum by (reason)
          (increase(numafit_scheduler_kubelet_refusals_total{job="numafit-scheduler", bound_by="numafit"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A kubelet refused a pod that numafit bound, with {{ $labels.reason }}.
          description: >-
            The pod has failed for good. The extender logs its name as "the kubelet refused a pod", and
            `numafit explain` on it says more. The usual causes are another scheduler's pods on the node,
            a failed device, and a restart of the kubelet.

      - alert: NumafitNodesSilent
        expr: >-
          max(
            numafit_scheduler_nodes{job="numafit-scheduler", view="silent"}
            and on (instance) numafit_scheduler_leader{job="numafit-scheduler"} == 1
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The scheduler has stopped using {{ $value }} node(s) whose agent is silent.
          description: >-
            Their NodeResourceTopology does not show a pod that was bound there. `numafit nodes` lists such
            pods as in flight. Check the agent and the kubelet on those nodes.
