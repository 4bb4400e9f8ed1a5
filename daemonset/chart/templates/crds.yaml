{{- /* Not in the chart's crds/ folder, whose objects Helm neither upgrades nor removes. */}}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $install := $.Values.crds.install }}
{{- if eq (toString $install) "auto" }}
{{- $there := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $crd.metadata.name }}
{{- $owner := dig "metadata" "annotations" dict $there }}
{{- $isOurs := and (eq (get $owner "meta.helm.sh/release-name") $.Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- $install = or (empty $there) $isOurs }}
{{- if not $install }}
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
{{- if $.Values.crds.keep }}{{ $_ := set $crd.metadata.annotations "helm.sh/resource-policy" "keep" }}{{ end }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
