apiVersion: v1
kind: Namespace
metadata:
  name: farside-agent
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: farside-agent, namespace: farside-agent}
---
# The agent passes on each caller's own name. Whoever may impersonate may do anything.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: farside-agent}
rules:
  - {apiGroups: [""], resources: [users, groups], verbs: [impersonate]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: farside-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: farside-agent}
subjects: [{kind: ServiceAccount, name: farside-agent, namespace: farside-agent}]
---
# It keeps its key in a Secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: farside-agent, namespace: farside-agent}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: farside-agent, namespace: farside-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: farside-agent}
subjects: [{kind: ServiceAccount, name: farside-agent, namespace: farside-agent}]
---
apiVersion: v1
kind: Secret
metadata: {name: farside-agent-token, namespace: farside-agent}
stringData:
  token: @token@
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: farside-agent, namespace: farside-agent}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: farside-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: farside-agent}
    spec:
      serviceAccountName: farside-agent
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: @image@
          args: [agent, --attached, --user-data=/token/token, --state-dir=/state, --health-port=8080]
          livenessProbe:
            httpGet: {path: /healthz, port: 8080}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: 8080}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /token, readOnly: true}
            - {name: state, mountPath: /state}
      volumes:
        - {name: token, secret: {secretName: farside-agent-token}}
        - {name: state, emptyDir: {}}
