{{- /* `dyn`, since a path may be in no schema, and fields cannot otherwise be gone through. */}}
{{- define "numafit.nowAndWas" -}}
- name: now
  expression: dyn(object)
- name: was
  expression: dyn(oldObject)
{{- end }}

{{- if (.Values.queues).enabled }}
{{- range (include "numafit.jobKinds" . | fromJson).kinds }}
{{- $this := dict "root" $ "component" "queues" "cluster" true }}
{{- $flag := .suspend | empty | ternary (printf "the annotation %s: \"true\"" .suspendAnnotation) (print .suspend ": true") }}

{{- if $.Values.queues.enforce }}
{{- include "numafit.policy" (merge (dict "suffix" (print "-gate" .suffix) "others" true) $this) }}
  matchConstraints:
    # It matches if the old or the new object has the label, so no other job can be held up.
    objectSelector:
      matchExpressions:
        - {key: numafit.io/queue, operator: Exists}
    resourceRules:
      - apiGroups: [{{ quote .group }}]
        apiVersions: [{{ quote .version }}]
        # An update of a Job's status can change its labels too.
        resources: {{ .builtIn | empty | ternary (list .resource) (list "jobs" "jobs/status") | toJson }}
        operations: [CREATE, UPDATE]
  variables:
    {{- include "numafit.nowAndWas" . | nindent 4 }}
    - name: queue
      expression: variables.now.metadata.?labels[?'numafit.io/queue']
    - name: suspended
      expression: variables.now{{ include "numafit.celSuspended" . }}
    - name: was_suspended
      expression: oldObject != null && variables.was{{ include "numafit.celSuspended" . }}
    - name: goes_on
      expression: >-
        oldObject != null && !variables.was_suspended && !variables.suspended &&
        !variables.was.?status.?conditions.orValue([]).exists(each,
        each.?status.orValue('') == 'True' && each.?type.orValue('') in {{ toJson .endConditions }})
  validations:
    - expression: oldObject != null || variables.suspended
      message: >-
        a job with the label numafit.io/queue must be created with {{ $flag }};
        its queue starts it when there is quota and a place
    - expression: "!variables.was_suspended || variables.suspended || !variables.queue.hasValue()"
      message: >-
        only its queue starts a job with the label numafit.io/queue; keep {{ $flag }},
        and see why it waits with `numafit queues`
    - expression: >-
        !variables.goes_on || variables.queue == variables.was.metadata.?labels[?'numafit.io/queue']
      message: >-
        the label numafit.io/queue cannot be added, changed or removed while a job runs;
        first suspend it with {{ $flag }}
    # It can say that the job's quota comes from a Reservation's. Without it, the job counts in full.
    - expression: >-
        !variables.goes_on || variables.now.metadata.?annotations[?'numafit.io/released-for'].orValue('') in
        ['', variables.was.metadata.?annotations[?'numafit.io/released-for'].orValue('')]
      message: only the queue controller sets the annotation numafit.io/released-for; leave it as it is
    - expression: >-
        !variables.goes_on || (
        {{- include "numafit.celNoGrowth" . | nindent 8 }})
      message: >-
        {{ .builtIn | empty | ternary "the pod templates and counts of a queue's job cannot change" "the parallelism and completions of a queue's job cannot rise" }} while it runs;
        first suspend it with {{ $flag }}, and it is queued again
{{- end }}

{{- if $.Values.admissionPolicy.enabled }}
{{- $annotations := list "numafit.io/released-for" "numafit.io/timeouts" "numafit.io/not-before" .suspendAnnotation | compact }}
{{- include "numafit.policy" (merge (dict "suffix" .suffix) $this) }}
  matchConstraints:
    resourceRules:
      - apiGroups: [{{ quote .group }}]
        apiVersions: [{{ quote .version }}]
        resources: [{{ quote .resource }}]
        operations: [UPDATE]
  variables:
    {{- include "numafit.nowAndWas" . | nindent 4 }}
    {{- include "numafit.changedKeys" "labels" | nindent 4 }}
    {{- include "numafit.changedKeys" "annotations" | nindent 4 }}
  validations:
    - expression: "'numafit.io/queue' in variables.old_labels"
      message: the queue controller may change only jobs with the label numafit.io/queue
    - expression: >-
        size(variables.changed_labels) == 0 &&
        variables.changed_annotations.all(key, key in {{ toJson $annotations }}) &&
        variables.now.metadata.?finalizers == variables.was.metadata.?finalizers &&
        variables.now.metadata.?ownerReferences == variables.was.metadata.?ownerReferences &&
        {{- include "numafit.celRestIsKept" . | nindent 8 }}
      message: >-
        the queue controller may change only {{ with .suspend }}{{ . }} and {{ end }}the annotations
        {{ join ", " $annotations }}
{{- end }}
{{- end }}
{{- end }}
