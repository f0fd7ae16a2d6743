# In the style of kubeadm's /etc/kubernetes/manifests/etcd.yaml. The test fills in the words between @ signs.
apiVersion: v1
kind: Pod
metadata:
  annotations:
    kubeadm.kubernetes.io/etcd.advertise-client-urls: @CLIENT@
  labels:
    component: etcd
    tier: control-plane
  name: etcd
  namespace: kube-system
spec:
  containers:
  - command:
    - etcd
    - --advertise-client-urls=@CLIENT@
    - --cert-file=@CERT@
    - --client-cert-auth=true
    - --data-dir=@DATA@
    - --experimental-initial-corrupt-check=true
    - --experimental-watch-progress-notify-interval=5s
    - --initial-advertise-peer-urls=@PEER@
    - --initial-cluster=m1=@PEER@
    - --key-file=@KEY@
    - --listen-client-urls=@CLIENT@
    - --listen-metrics-urls=@METRICS@
    - --listen-peer-urls=@PEER@
    - --name=m1
    - --peer-cert-file=@CERT@
    - --peer-client-cert-auth=true
    - --peer-key-file=@KEY@
    - --peer-trusted-ca-file=@CA@
    - --snapshot-count=10000
    - --trusted-ca-file=@CA@
    image: example.com/etcd:3.5.21-0
    livenessProbe:
      httpGet:
        host: 127.0.0.1
        path: /livez
        port: 2381
    name: etcd
  hostNetwork: true
status: {}
