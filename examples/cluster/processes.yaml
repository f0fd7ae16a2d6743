# Three etcd processes on this host, started by hand and configured by flags.
driver: process
bin_dir: /opt/etcd/bin # holds etcd-3.5.37, etcd-3.6.18...
members:
  - {name: m1, endpoint: "http://127.0.0.1:12379", data_dir: /var/lib/etcd/m1}
  - {name: m2, endpoint: "http://127.0.0.1:22379", data_dir: /var/lib/etcd/m2}
  - {name: m3, endpoint: "http://127.0.0.1:32379", data_dir: /var/lib/etcd/m3}
