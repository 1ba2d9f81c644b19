apiVersion: batch/v1
kind: Job
metadata:
  name: dataloader-trainer
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {app: dataloader, role: trainer}
    spec:
      restartPolicy: Never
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
        - name: trainer
          image: dataloader
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
          command: [python3, trainer.py]
          env:
            - {name: DATALOADER_ADDRESS, value: "tcp://dataloader:5555"}
          resources:
            requests: {cpu: "1", memory: 512Mi}
