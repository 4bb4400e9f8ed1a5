{{- if .Values.agent.enabled }}
{{- range $group := (include "numafit.groups" . | fromJson).groups }}
{{- $this := dict "root" $ "component" "agent" "suffix" .suffix "group" . "mounts" .mounts }}
{{- $values := .values }}
{{- include "numafit.groupConfig" $this }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "numafit.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "numafit.groupSelector" $this | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # The kubelet drops a resource when its old plugin leaves, even if a new one has registered.
      maxSurge: 0
      maxUnavailable: {{ $values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- merge (include "numafit.groupSelector" $this | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "numafit.io/config-checksum" (sha256sum .file)) ($values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "numafit.name" $ }}-agent
      {{- if .hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with $values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: 15
      containers:
        - name: agent
          {{- include "numafit.image" $ | nindent 10 }}
          args: [agent, --config=/etc/numafit/agent.yaml]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- if and .gpu $values.runtimeClassName }}
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: utility
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .port }}
          {{- $get := dict "port" "metrics" }}
          {{- with .host }}{{ $_ := set $get "host" . }}{{ end }}
          {{- include "numafit.probes" (dict "root" $ "get" $get) | nindent 10 }}
          resources: {{ toJson ($values.resources | default dict) }}
          securityContext:
            {{- if .privileged }}
            privileged: true
            readOnlyRootFilesystem: true
            runAsUser: 0
            runAsGroup: 0
            {{- else }}
            {{- include "numafit.plainRoot" . | nindent 12 }}
            {{- end }}
          # The default lies under /dev, which may be the host's.
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- include "numafit.groupMounts" .mounts | nindent 12 }}
            {{- if .privileged }}
            # A container's own /dev lacks the files of drivers that load after its start.
            - name: dev
              mountPath: /dev
            {{- end }}
      {{- include "numafit.groupPod" $this | nindent 6 }}
{{- end }}
{{- end }}
