apiVersion: v1
kind: Service
metadata:
  name: scheduler
spec:
  clusterIP: None
  # The members of etcd have to find each other before any is ready.
  publishNotReadyAddresses: true
  selector: {app: scheduler}
  ports:
    - {name: scheduler, port: 9090}
    - {name: etcd, port: 9091}
    - {name: etcd-peer, port: 9092}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: scheduler
spec:
  serviceName: scheduler
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: scheduler}
  template:
    metadata:
      labels: {app: scheduler}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {app: scheduler}}}
      containers:
        - name: scheduler
          image: aenv
          args: [scheduler]
          envFrom:
            - configMapRef: {name: aenv}
          env:
            - {name: AENV_CLUSTER_TOKEN, valueFrom: {secretKeyRef: {name: aenv, key: AENV_CLUSTER_TOKEN}}}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: AENV_SCHEDULER_ADVERTISE, value: "$(POD).scheduler:9090"}
          readinessProbe: {tcpSocket: {port: 9090}}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: home, mountPath: /var/lib/aenv}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: scheduler
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: scheduler}
