{{/*
Each kind of job as JSON under "kinds", with Job first: its config with the defaults filled in, its group and
version, and a suffix for names. Rights and policies follow from here.
*/}}
{{- define "numafit.jobKinds" -}}
{{- $job := dict "apiVersion" "batch/v1" "kind" "Job" "resource" "jobs" "suspend" "spec.suspend" "endConditions" (list "Complete" "Failed") "builtIn" true -}}
{{- $kinds := list -}}
{{- $seen := dict -}}
{{- range prepend (get (.Values.queues.config | default dict) "kinds" | default list) $job -}}
  {{- $kind := deepCopy . -}}
  {{- $parts := splitList "/" .apiVersion -}}
  {{- $name := printf "%s.%s" .resource (first $parts) -}}
  {{- if hasKey $seen $name -}}
    {{- fail (printf "queues.config.kinds: %s %s" $name (eq $name "jobs.batch" | ternary "is built in" "is described twice")) -}}
  {{- end -}}
  {{- $_ := set $seen $name true -}}
  {{- if eq (empty .suspend) (empty .suspendAnnotation) -}}
    {{- fail (printf "queues.config.kinds: give %s either suspend or suspendAnnotation" $name) -}}
  {{- end -}}
  {{- $_ := set $kind "group" (first $parts) -}}
  {{- $_ := set $kind "version" (last $parts) -}}
  {{- $_ := set $kind "suffix" (print "-" $name) -}}
  {{- $_ := set $kind "endConditions" (.endConditions | default (list "Complete" "Completed" "Succeeded" "Failed") | toStrings) -}}
  {{- $kinds = append $kinds $kind -}}
{{- end -}}
{{- toJson (dict "kinds" $kinds) -}}
{{- end }}

{{/* Takes a path such as spec.suspend, and gives the CEL that picks it from an object as an optional. */}}
{{- define "numafit.celPath" -}}
{{- /* By index, since a field may have the name of a CEL keyword. */ -}}
{{- range splitList "." . }}[?{{ squote . }}]{{ end -}}
{{- end }}

{{/* Takes a kind, and gives the CEL that says, after an object, whether that is suspended. */}}
{{- define "numafit.celSuspended" -}}
{{- if .suspend -}}
{{ include "numafit.celPath" .suspend }}.orValue(false) == true
{{- else -}}
.metadata.?annotations[?{{ squote .suspendAnnotation }}].orValue('') == 'true'
{{- end -}}
{{- end }}

{{/* Takes a kind, and gives the CEL that says whether `now` asks for no more than `was`. */}}
{{- define "numafit.celNoGrowth" -}}
{{- $checks := list -}}
{{- if .builtIn -}}
  {{- /* The API server itself keeps the template of a Job that is not suspended. */ -}}
  {{- $checks = list
    "variables.now.spec.parallelism <= variables.was.spec.parallelism"
    "variables.now.spec.?completions.orValue(2147483647) <= variables.was.spec.?completions.orValue(2147483647)"
  -}}
{{- end -}}
{{- range .podSets -}}
  {{- range .each | empty | ternary (concat (list .template .completions) (toStrings .count)) (list .each) | compact -}}
    {{- $checks = append $checks (printf "variables.now%[1]s == variables.was%[1]s" (include "numafit.celPath" .)) -}}
  {{- end -}}
{{- end -}}
{{- join " &&\n" (uniq $checks) -}}
{{- end }}

{{/* Takes a kind, and gives the CEL that says whether `now` is `was`, but for metadata and the suspend flag. */}}
{{- define "numafit.celRestIsKept" -}}
{{- $checks := list -}}
{{- $above := "" -}}
{{- range $field := splitList "." (.suspend | default "metadata") -}}
  {{- $free := empty $above | ternary (uniq (list "metadata" $field)) (list $field) | toJson | replace `"` "'" -}}
  {{- $within := empty $above | ternary "" (print $above ".orValue({})") -}}
  {{- $checks = concat $checks (list
    (printf "variables.was%[1]s.all(key, key in %[2]s || key in variables.now%[1]s)" $within $free)
    (printf "variables.now%[1]s.all(key, key in %[2]s || variables.now%[3]s[?key] == variables.was%[3]s[?key])" $within $free $above)
  ) -}}
  {{- $above = print $above (include "numafit.celPath" $field) -}}
{{- end -}}
{{- join " &&\n" $checks -}}
{{- end }}
