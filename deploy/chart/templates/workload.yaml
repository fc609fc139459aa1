{{- $name := include "name" . }}
{{- $isHub := eq .Values.role "hub" }}
{{- $host := "farside-hub.farside-system.svc" }}
{{- if ne .Release.Namespace "farside-system" }}
{{- fail "Farside runs in the namespace farside-system; give --namespace farside-system" }}
{{- end }}
{{- $isShared := gt (int .Values.replicas) 1 }}
{{- if and (not $isHub) (or .Values.sites.address .Values.proxy.address .Values.store.storageClass .Values.store.url .Values.localDelivery $isShared) }}
{{- fail "sites, proxy, store, replicas and localDelivery are for the hub; leave them out" }}
{{- end }}
{{- if and (or $isShared .Values.store.secret) (not .Values.store.url) }}
{{- fail "replicas and store.secret need a store to share; give store.url" }}
{{- end }}
{{- if and $isHub .Values.productGroups }}
{{- fail "productGroups is for the operator; leave it out" }}
{{- end }}
{{- if and $isHub (not $isShared) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: farside-system
  labels: {{ include "labels" . }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ quote .Values.store.size }}}
  {{- with .Values.store.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}, namespace: farside-system, labels: {{ include "labels" . }}}
spec:
  replicas: {{ .Values.replicas }}
  {{- if $isShared }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  {{- else }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {{ include "labels" . }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      serviceAccountName: {{ $name }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- if $isShared }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/name: {{ $name }}}}
      {{- end }}
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- if $isHub }}
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
      # It reaches sites through its own proxy, and not every network lets a pod reach itself by a Service.
      hostAliases: [{ip: 127.0.0.1, hostnames: [{{ $host }}]}]
        {{- end }}
      containers:
        - name: {{ .Values.role }}
          image: {{ required "give the image that `farside image` makes" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - {{ .Values.role }}
            - --state-dir=/state/{{ .Values.role }}
            - --programs=/
            - --webhook-listen=0.0.0.0:9443
            - --webhook-service
            - --receiver-listen=0.0.0.0:9292
            - --health-port=8080
            {{- if $isHub }}
            - --sites-listen=0.0.0.0:7443
            - {{ printf "--sites-address=%s" (.Values.sites.address | default (printf "%s:7443" $host)) | quote }}
            - --proxy-listen=0.0.0.0:7444
            - {{ printf "--proxy-address=%s" (.Values.proxy.address | default (printf "%s:7444" $host)) | quote }}
            {{- else }}
            - --push-listen=0.0.0.0:8082
            {{- end }}
            {{- with .Values.store.url }}
            - {{ printf "--store=%s" . | quote }}
            {{- end }}
            {{- if $isShared }}
            - --peers-listen=0.0.0.0:7445
            - --peers-address=$(POD_IP):7445
            {{- end }}
            {{- range .Values.trustedNamespaces }}
            - {{ printf "--trusted-namespace=%s" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- $env := prepend .Values.env (dict "name" "FARSIDE_LOG_FORMAT" "value" .Values.logFormat) }}
          {{- if $isShared }}
          {{- $env = prepend $env (dict "name" "POD_IP" "valueFrom" (dict "fieldRef" (dict "fieldPath" "status.podIP"))) }}
          {{- end }}
          env: {{ toJson $env }}
          {{- with .Values.store.secret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          {{- if $isHub }}
          ports: [{name: sites, containerPort: 7443}, {name: proxy, containerPort: 7444}]
          {{- end }}
          livenessProbe:
            httpGet: {path: /healthz, port: 8080}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: 8080}
            periodSeconds: 2
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: state, mountPath: /state}]
      volumes:
        - name: state
          {{- if and $isHub (not $isShared) }}
          persistentVolumeClaim: {claimName: {{ $name }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
