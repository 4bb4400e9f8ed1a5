{{- /* Not in the chart's crds/ folder, whose objects Helm neither upgrades nor removes. */}}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- /* Only gangs need this one. */}}
{{- $isPodGroup := eq $crd.spec.names.kind "PodGroup" }}
{{- $isForQueues := eq $crd.spec.group "numafit.io" }}
{{- $install := and (or ($.Values.queues).enabled (not $isForQueues)) $.Values.crds.install }}
{{- if eq (toString $install) "auto" }}
{{- $there := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $crd.metadata.name }}
{{- $owner := dig "metadata" "annotations" dict $there }}
{{- $isOurs := and (eq (get $owner "meta.helm.sh/release-name") $.Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- $install = or (empty $there) $isOurs }}
{{- if not (or $install $isPodGroup) }}
{{- $served := list }}
{{- range $there.spec.versions }}{{ if .served }}{{ $served = append $served .name }}{{ end }}{{ end }}
{{- range $crd.spec.versions }}
{{- if not (has .name $served) }}
{{- fail (printf "the cluster's CRD %s does not serve %s; upgrade it, or whatever installed it" $crd.metadata.name .name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if $install }}
{{- $_ := set $crd.metadata "labels" (include "numafit.labels" $ | fromYaml) }}
{{- /* Users' own objects would go with their CRD. */}}
{{- if or $.Values.crds.keep $isPodGroup $isForQueues }}
{{- $_ := set $crd.metadata "annotations" (merge (dict "helm.sh/resource-policy" "keep") ($crd.metadata.annotations | default dict)) }}
{{- end }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
