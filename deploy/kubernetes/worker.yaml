# A worker on each node that has the label rollfarm/worker=true. It expects the node to itself.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rollfarm-worker
  namespace: rollfarm
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rollfarm-worker}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rollfarm-worker}
    spec:
      nodeSelector: {rollfarm/worker: "true"}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than the drain.
      terminationGracePeriodSeconds: 660
      # The pause container is then PID 1, and reaps orphans.
      shareProcessNamespace: true
      containers:
        - name: worker
          image: rollfarm
          imagePullPolicy: IfNotPresent
          args: [worker, --name, $(NODE), --token-file, /etc/rollfarm/token/token, --drain, 10m,
            --metrics, "0.0.0.0:7434", --log-format, json]
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: ROLLFARM_URL, value: "https://rollfarm.rollfarm.svc:7433"}
            - {name: ROLLFARM_CA, value: /etc/rollfarm/ca/ca.crt}
            - {name: DOCKER_CONFIG, value: /etc/rollfarm/docker}
          ports:
            - {name: metrics, containerPort: 7434}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: metrics}
            timeoutSeconds: 5
            failureThreshold: 12
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: home, mountPath: /var/lib/rollfarm}
            - {name: token, mountPath: /etc/rollfarm/token, readOnly: true}
            - {name: ca, mountPath: /etc/rollfarm/ca, readOnly: true}
            - {name: logins, mountPath: /etc/rollfarm/docker, readOnly: true}
      volumes:
        # Images and snapshots outlast the pod.
        - {name: home, hostPath: {path: /var/lib/rollfarm, type: DirectoryOrCreate}}
        - {name: token, secret: {secretName: rollfarm-worker, defaultMode: 256}}
        # The certificate alone: the server's key stays off these nodes.
        - {name: ca, configMap: {name: rollfarm-ca}}
        # Registry logins. Jobs get none of them without --lend-login in args.
        - name: logins
          secret:
            secretName: rollfarm-registries
            optional: true
            defaultMode: 256
            items: [{key: .dockerconfigjson, path: config.json}]
