{{- $name := include "numafit.name" . }}
{{- $parts := list }}
{{- range list "agent" "scheduler" "queues" }}
{{- if (get $.Values . | default dict).enabled }}{{ $parts = append $parts . }}{{ end }}
{{- end }}

{{- /* Takes the root, and the values of one of the three objects. */}}
{{- define "numafit.monitoringMetadata" -}}
name: {{ include "numafit.name" .root }}{{ .suffix }}
namespace: {{ quote .root.Release.Namespace }}
labels:
  {{- merge (include "numafit.labels" .root | fromYaml) (.values.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- /*
Takes the root, a text, and the quote that the text uses, and confines its queries to this release.
The files are no Helm templates, so that they also serve a Prometheus or Grafana as they are.
*/}}
{{- define "numafit.ownQueries" -}}
{{- $q := .quote -}}
{{- $own := print "namespace=" $q .root.Release.Namespace $q ", job=" $q (include "numafit.name" .root) "-" -}}
{{- .text | replace (print "job=" $q "numafit-") $own -}}
{{- end }}

{{- with .Values.monitoring.podMonitor }}
{{- if and .enabled $parts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "numafit.monitoringMetadata" (dict "root" $ "values" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "numafit.selector" $ | nindent 6 }}
    matchExpressions:
      - key: app.kubernetes.io/component
        operator: In
        values: {{ toJson $parts }}
  podMetricsEndpoints:
    - port: metrics
      {{- with .interval }}
      interval: {{ . }}
      {{- end }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: job
          replacement: {{ print $name "-$1" | quote }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.rules }}
{{- if and .enabled $parts }}
{{- /* An idle agent confirms its NRT only once a resync. */}}
{{- $stale := 240 }}
{{- range (include "numafit.groups" $ | fromJson).groups }}
{{- $stale = max $stale (mulf 2 (get (.values.config | default dict) "resyncSeconds" | default 0)) }}
{{- end }}
{{- $groups := list }}
{{- range $parts }}
{{- $text := $.Files.Get (print "files/" . "-rules.yaml") | replace "} < 240" (print "} < " $stale) }}
{{- $rules := include "numafit.ownQueries" (dict "root" $ "text" $text "quote" `"`) | fromYaml }}
{{- $groups = concat $groups $rules.groups }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "numafit.monitoringMetadata" (dict "root" $ "values" .) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if and .enabled $parts }}
{{- $dashboard := $.Files.Get "files/dashboard.json" | fromJson }}
{{- /* Only the panels of parts that are on, and the rows that have any. */}}
{{- $panels := list }}
{{- $row := list }}
{{- range $dashboard.panels }}
{{- if eq .type "row" }}
{{- $row = list . }}
{{- else if regexMatch (printf `job=."numafit-(%s)` (join "|" $parts)) (toJson .) }}
{{- $panels = concat $panels $row (list .) }}
{{- $row = list }}
{{- end }}
{{- end }}
{{- $text := mergeOverwrite $dashboard (dict "uid" $name "title" $name "panels" $panels) | toRawJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "numafit.monitoringMetadata" (dict "root" $ "values" . "suffix" "-dashboard") | nindent 2 }}
data:
  {{ $name }}.json: |
    {{ include "numafit.ownQueries" (dict "root" $ "text" $text "quote" `\"`) }}
{{- end }}
{{- end }}
