{{- $name := include "name" . }}
{{- $isHub := eq .Values.role "hub" }}
{{- $all := "[get, list, watch, create, update, patch, delete]" }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: farside-system, labels: {{ include "labels" . }}}
{{- if .Values.clusterAdmin }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}-admin, labels: {{ include "labels" . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: farside-system}]
{{- else }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}, labels: {{ include "labels" . }}}
rules:
  - apiGroups: [farside.dev, workload.nephio.org, infra.nephio.org, source.toolkit.fluxcd.io, kustomize.toolkit.fluxcd.io, helm.toolkit.fluxcd.io, notification.toolkit.fluxcd.io]
    resources: ["*"]
    verbs: {{ $all }}
  # Credentials, values and revisions lie in the tenants' namespaces.
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: {{ $all }}}
  - {apiGroups: [""], resources: [events], verbs: [create, get, list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  # To see whether Flux is deployed.
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list, watch]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions, customresourcedefinitions/status]
    resourceNames: {{ include "crds" . }}
    verbs: [create, patch]
  {{- if or .Values.localDelivery (not $isHub) }}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [impersonate]}
  {{- end }}
  {{- if $isHub }}
  # The proxy asks who each caller is, and what they may do.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [farside-site-user, farside-site-troubleshooter]
    verbs: [get, create, patch]
  {{- else }}
  # Local NFDeployments, and collectors.
  - {apiGroups: [operator.gnmic.dev], resources: ["*"], verbs: {{ $all }}}
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: {{ $all }}}
  - {apiGroups: [""], resources: [services], verbs: {{ $all }}}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
  - {apiGroups: [cert-manager.io], resources: [certificates], verbs: {{ $all }}}
  - {apiGroups: [cert-manager.io], resources: [issuers], verbs: [get, list, watch]}
  # Products: their workloads' health, DPUs' marks, and the rights that it passes on to its Jobs.
  - {apiGroups: [apps], resources: [daemonsets, replicasets], verbs: [get, list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [create, patch{{ if .Values.productGroups }}, delete{{ end }}]}
  - apiGroups: [cert-manager.io, k8s.cni.cncf.io, crd.projectcalico.org, storage.k8s.io]
    resources: [clusterissuers, network-attachment-definitions, ippools, storageclasses]
    verbs: [list]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles, clusterrolebindings]
    resourceNames: [farside-discovery, farside-crd-installer]
    verbs: [get, create, patch]
  {{- with .Values.productGroups }}
  - {apiGroups: {{ toJson . }}, resources: ["*"], verbs: [get, list, watch, patch, delete]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}, labels: {{ include "labels" . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: farside-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: farside-system, labels: {{ include "labels" . }}}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch{{ if gt (int .Values.replicas) 1 }}, list, watch, delete{{ end }}]}
  {{- if $isHub }}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    resourceNames: [farside-hub-info]
    verbs: [get, create, patch]
  {{- else }}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, patch, delete, deletecollection]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get, create, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: farside-system, labels: {{ include "labels" . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: farside-system}]
{{- end }}
