# A static pod whose init container brings the data to the version of its etcd. To upgrade or roll back, change
# --target-version and etcd's image together. In a manifest of your own, only `initContainers` is new.
apiVersion: v1
kind: Pod
metadata:
  name: etcd
  namespace: kube-system
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  initContainers:
    - name: migrate
      image: registry.example.com/migrate:0.1.0
      command:
        - /usr/local/bin/migrate
        - --data-dir=/var/lib/etcd
        - --target-version=3.6.4
      # A refusal shows in `kubectl describe pod` and `crictl inspect`.
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: etcd-data, mountPath: /var/lib/etcd}
  containers:
    - name: etcd
      image: registry.example.com/etcd:3.6.4
      command:
        - etcd
        - --data-dir=/var/lib/etcd
      volumeMounts:
        - {name: etcd-data, mountPath: /var/lib/etcd}
  volumes:
    - name: etcd-data
      hostPath: {path: /var/lib/etcd, type: DirectoryOrCreate}
