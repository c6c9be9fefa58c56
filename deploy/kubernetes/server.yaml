# One server, with embedded NATS and Temporal on its volume. See ../README.md for the Secrets, and for more servers.
apiVersion: v1
kind: Service
metadata:
  name: rollfarm
  namespace: rollfarm
spec:
  selector: {app.kubernetes.io/name: rollfarm-server}
  ports:
    - {name: https, port: 7433, targetPort: https}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rollfarm-server
  namespace: rollfarm
spec:
  serviceName: rollfarm
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: rollfarm-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rollfarm-server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7433
        runAsGroup: 7433
        fsGroup: 7433
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: rollfarm
          imagePullPolicy: IfNotPresent
          args: [serve, --no-worker, --listen, "0.0.0.0:7433", --state, /data/server, --log-format, json,
            --tls-cert, /etc/rollfarm/tls/tls.crt, --tls-key, /etc/rollfarm/tls/tls.key]
          env:
            - {name: ROLLFARM_HOME, value: /data/home}
          # ROLLFARM_ADMIN_TOKEN, and the AWS_ variables of a bucket.
          envFrom:
            - secretRef: {name: rollfarm-server}
          ports:
            - {name: https, containerPort: 7433}
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          # /healthz fails while the server waits for something else, which a restart would not bring.
          livenessProbe:
            tcpSocket: {port: https}
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/rollfarm/tls, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: tls, secret: {secretName: rollfarm-tls}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
