{{- define "name" }}farside-{{ .Values.role }}{{ end }}

{{- define "labels" }}
{{- toJson (dict "app.kubernetes.io/name" (include "name" .) "app.kubernetes.io/part-of" "farside") }}
{{- end }}

{{- define "port" }}{{ splitList ":" . | last }}{{ end }}

{{/* The CRDs that a role installs for itself. */}}
{{- define "crds" }}
{{- $own := dict "farside.dev" "sites registrations releases rollouts apppackages apps appsets" }}
{{- if eq .Values.role "operator" }}
{{- $own = dict "farside.dev" "products productinstances components" "operator.gnmic.dev" "clusters pipelines targets targetprofiles subscriptions outputs inputs processors tunneltargetpolicies targetsources" }}
{{- end }}
{{- $shared := dict "workload.nephio.org" "nfdeployments nfconfigs" "infra.nephio.org" "workloadclusters" "source.toolkit.fluxcd.io" "gitrepositories helmrepositories ocirepositories" "kustomize.toolkit.fluxcd.io" "kustomizations" "helm.toolkit.fluxcd.io" "helmreleases" "notification.toolkit.fluxcd.io" "receivers alerts providers" }}
{{- $names := list }}
{{- range $group, $plurals := merge $own $shared }}
{{- range splitList " " $plurals }}{{ $names = append $names (printf "%s.%s" . $group) }}{{ end }}
{{- end }}
{{- toJson $names }}
{{- end }}
