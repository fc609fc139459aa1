apiVersion: v1
kind: Namespace
metadata:
  name: farside-system
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: farside-operator, namespace: farside-system}
---
# The engine applies whatever a trusted namespace delivers, and acts as any other's ServiceAccount.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: farside-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: farside-operator, namespace: farside-system}]
---
apiVersion: v1
kind: Service
metadata: {name: farside-operator, namespace: farside-system}
spec:
  selector: {app.kubernetes.io/name: farside-operator}
  ports: [{name: webhook, port: 443, targetPort: 9443}, {name: push, port: 8082}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: farside-operator, namespace: farside-system}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: farside-operator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: farside-operator}
    spec:
      serviceAccountName: farside-operator
      priorityClassName: system-cluster-critical
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: @image@
          imagePullPolicy: Never
          args: @args@
          livenessProbe:
            httpGet: {path: /healthz, port: 8080}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: 8080}
            periodSeconds: 2
            timeoutSeconds: 10
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: state, mountPath: /state}]
      volumes: [{name: state, emptyDir: {}}]
