# A kubeadm control plane of one node, on that node. It needs --allow-downtime.
driver: static-pod
versions: [3.5.37, 3.6.18, 3.7.5]
cacert: /etc/kubernetes/pki/etcd/ca.crt
cert: /etc/kubernetes/pki/etcd/healthcheck-client.crt
key: /etc/kubernetes/pki/etcd/healthcheck-client.key
state_dir: /var/lib/etcd-migrate
members:
  - name: cp1
    endpoint: https://127.0.0.1:2379
    manifest: /etc/kubernetes/manifests/etcd.yaml
    data_dir: /var/lib/etcd
