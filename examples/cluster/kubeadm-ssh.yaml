# A kubeadm control plane of three nodes, each with migrate installed, rolled from one of them.
driver: commands
versions: [3.5.37, 3.6.18, 3.7.5]
cacert: /etc/kubernetes/pki/etcd/ca.crt
cert: /etc/kubernetes/pki/etcd/healthcheck-client.crt
key: /etc/kubernetes/pki/etcd/healthcheck-client.key
state_dir: /var/lib/etcd-migrate
members:
  - {name: cp1, endpoint: "https://192.0.2.11:2379"}
  - {name: cp2, endpoint: "https://192.0.2.12:2379"}
  - {name: cp3, endpoint: "https://192.0.2.13:2379"}
commands:
  check: [ssh, "root@{host}", 'image=$(migrate cluster pod check {version}) && crictl pull "$image"']
  stop: [ssh, "root@{host}", migrate cluster pod stop]
  switch: [ssh, "root@{host}", "migrate cluster pod switch {version}"]
  start: [ssh, "root@{host}", migrate cluster pod start]
