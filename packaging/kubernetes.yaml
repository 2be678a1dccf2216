# Redis and a client in unmodified images, with a lane between them. See containers.md.
# It has been tried only as namespaces, and not under Kubernetes.
#
# Each node needs the shim, and at every boot a directory that its other users cannot reach:
#
#   sudo install -d -m 700 /run/sidelane-pods
#   sudo install -d -m 1777 /run/sidelane-pods/shared

apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector:
    app: redis
  ports:
    - port: 6379
---
apiVersion: v1
kind: Pod
metadata:
  name: redis
  labels:
    app: redis
spec:
  securityContext: {seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: redis
      image: redis:7-bookworm
      env:
        - {name: LD_PRELOAD, value: /opt/libsidelane-preload.so}
      volumeMounts:
        - {name: shim, mountPath: /opt/libsidelane-preload.so, readOnly: true}
        - {name: sidelane, mountPath: /run/sidelane}
  volumes:
    - name: shim
      hostPath: {path: /usr/local/lib/libsidelane-preload.so, type: File}
    - name: sidelane
      hostPath: {path: /run/sidelane-pods/shared, type: Directory}
---
apiVersion: v1
kind: Pod
metadata:
  name: client
spec:
  securityContext: {seccompProfile: {type: RuntimeDefault}}
  restartPolicy: OnFailure
  # Only pods on one node can share memory.
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - labelSelector:
            matchLabels:
              app: redis
          topologyKey: kubernetes.io/hostname
  containers:
    - name: client
      image: redis:7-bookworm
      args: [redis-benchmark, -h, redis, -t, get, -n, "2000000", -q]
      env:
        - {name: LD_PRELOAD, value: /opt/libsidelane-preload.so}
      volumeMounts:
        - {name: shim, mountPath: /opt/libsidelane-preload.so, readOnly: true}
        - {name: sidelane, mountPath: /run/sidelane}
  volumes:
    - name: shim
      hostPath: {path: /usr/local/lib/libsidelane-preload.so, type: File}
    - name: sidelane
      hostPath: {path: /run/sidelane-pods/shared, type: Directory}
