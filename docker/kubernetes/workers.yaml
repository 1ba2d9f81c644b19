apiVersion: apps/v1
kind: Deployment
metadata:
  name: dataloader-worker
spec:  # no replicas: the autoscaler sets them
  selector:
    matchLabels: {app: dataloader, role: worker}
  template:
    metadata:
      labels: {app: dataloader, role: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: key
          secret: {secretName: dataloader-key, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
      containers:
        - name: worker
          image: dataloader
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
          # Keep -n equal to the CPU request.
          args: [worker, --connect, "tcp://dataloader:5555", -n, "2", --bind, "0.0.0.0:5556"]
          ports:
            - {name: data, containerPort: 5556}
          resources:
            requests: {cpu: "2", memory: 1Gi}
          # No liveness probe: a pool replaces its own workers, and exits if it loses the service.
          readinessProbe:
            tcpSocket: {port: data}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dataloader-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: dataloader-worker}
  minReplicas: 1
  maxReplicas: 16
  metrics:  # workers rest when the trainers' queues are full, so busy ones mean too few
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
