{{/* A ClusterRole for the operator to grant. Takes the root, a suffix, rules, and optionally more labels. */}}
{{- define "numafit.usersRole" }}
{{- $metadata := include "numafit.metadata" (merge (dict "component" "queues" "cluster" true) .) | fromYaml }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- merge $metadata (dict "labels" (.labels | default dict)) | toYaml | nindent 2 }}
rules:
  {{- toYaml .rules | nindent 2 }}
{{- end }}

{{- if (.Values.queues).enabled }}
{{- $this := dict "root" . "component" "queues" }}
{{- $reservations := dict "apiGroups" (list "numafit.io") "resources" (list "reservations") }}
{{- $read := list
  (dict "apiGroups" (list "") "resources" (list "pods" "nodes" "limitranges"))
  (dict "apiGroups" (list "topology.node.k8s.io") "resources" (list "noderesourcetopologies"))
  (dict "apiGroups" (list "scheduling.k8s.io") "resources" (list "priorityclasses"))
  (dict "apiGroups" (list "node.k8s.io") "resources" (list "runtimeclasses"))
  (dict "apiGroups" (list "scheduling.x-k8s.io") "resources" (list "podgroups"))
  (dict "apiGroups" (list "numafit.io") "resources" (list "queues" "reservations"))
}}
{{- $rules := list }}
{{- $viewing := list }}
{{- range $read }}
{{- $rules = append $rules (merge (dict "verbs" (list "list" "watch")) .) }}
{{- $viewing = append $viewing (merge (dict "verbs" (list "list")) .) }}
{{- end }}
{{- $rules = concat $rules (list
  (merge (dict "verbs" (list "get" "create" "delete")) $reservations)
  (dict "apiGroups" (list "numafit.io") "resources" (list "queues/status" "reservations/status") "verbs" (list "patch"))
  (dict "apiGroups" (list "") "resources" (list "events") "verbs" (list "create"))
) }}
{{- include "numafit.account" $this }}
{{- include "numafit.role" (merge (dict "cluster" true "rules" $rules) $this) }}

{{- range (include "numafit.jobKinds" . | fromJson).kinds }}
{{- $jobs := dict "apiGroups" (list .group) "resources" (list .resource) }}
{{- $viewing = append $viewing (merge (dict "verbs" (list "list")) $jobs) }}
{{- $own := list (merge (dict "verbs" (list "list" "watch" "patch")) $jobs) }}
{{- include "numafit.role" (merge (dict "cluster" true "suffix" .suffix "rules" $own) $this) }}
{{- end }}

{{- $leases := dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") }}
{{- /* RBAC cannot confine `create` to a name. */}}
{{- $election := list
  (merge (dict "verbs" (list "create")) $leases)
  (merge (dict "verbs" (list "get" "list" "watch" "update") "resourceNames" (list (print (include "numafit.name" .) "-queues"))) $leases)
}}
{{- include "numafit.role" (merge (dict "suffix" "-election" "rules" $election) $this) }}

{{- if .Values.scheduler.enabled }}
{{- $honour := list (merge (dict "verbs" (list "list" "watch")) $reservations) }}
{{- include "numafit.role" (dict "root" . "component" "scheduler" "cluster" true "suffix" "-reservations" "rules" $honour) }}
{{- end }}

{{- $reserve := list (merge (dict "verbs" (list "get" "list" "watch" "create" "patch" "update" "delete")) $reservations) }}
{{- $see := list (merge (dict "verbs" (list "get" "list" "watch")) $reservations) }}
{{- include "numafit.usersRole" (dict "root" . "suffix" "-reserver" "rules" $reserve) }}
{{- include "numafit.usersRole" (dict "root" . "suffix" "-viewer" "rules" $viewing) }}
{{- include "numafit.usersRole" (dict "root" . "suffix" "-aggregate-to-view" "rules" $see "labels" (dict "rbac.authorization.k8s.io/aggregate-to-view" "true")) }}
{{- end }}
