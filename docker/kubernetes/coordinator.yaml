apiVersion: v1
kind: Service
metadata:
  name: dataloader
spec:
  selector: {app: dataloader, role: coordinator}
  ports:
    - {name: control, port: 5555}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dataloader-coordinator
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would split the workers and trainers between them
  selector:
    matchLabels: {app: dataloader, role: coordinator}
  template:
    metadata:
      labels: {app: dataloader, role: coordinator}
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
        - name: coordinator
          image: dataloader
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
          args: [serve, custom.toml, --bind, "tcp://0.0.0.0:5555", --workers, "0"]
          ports:
            - {name: control, containerPort: 5555}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          startupProbe:  # building a large dataset can take minutes
            tcpSocket: {port: control}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            tcpSocket: {port: control}
          livenessProbe:
            exec:
              command: [dataloader, status, --connect, "tcp://127.0.0.1:5555"]
            periodSeconds: 10
            timeoutSeconds: 10
