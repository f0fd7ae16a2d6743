# etcd.service on three hosts. Each has migrate, and each release's binary as /opt/etcd/X.Y.Z/etcd.
# /opt/etcd/current is a symlink to one of those folders, such as "3.5.37", and the unit has:
#   EnvironmentFile=/opt/etcd/current/etcd.env
#   ExecStart=/opt/etcd/current/etcd
driver: commands
versions: [3.5.37, 3.6.18, 3.7.5]
cacert: pki/ca.crt
cert: pki/client.crt
key: pki/client.key
members:
  - {name: etcd1, endpoint: "https://etcd1.example.com:2379", data_dir: /var/lib/etcd}
  - {name: etcd2, endpoint: "https://etcd2.example.com:2379", data_dir: /var/lib/etcd}
  - {name: etcd3, endpoint: "https://etcd3.example.com:2379", data_dir: /var/lib/etcd}
commands:
  check:
    - ssh
    - root@{host}
    - |
      set -e; cd /opt/etcd
      {version}/etcd --version | grep -xF 'etcd Version: {version}'
      migrate config translate current/etcd.env --from-version {from} --target-version {version} > /dev/null
  stop: [ssh, "root@{host}", systemctl stop etcd]
  repair: [ssh, "root@{host}", "DO_NOT_MOVE_BINARIES=true migrate --data-dir {data_dir:shell} --target-version {version}"]
  switch:
    - ssh
    - root@{host}
    - |
      set -e; umask 077; cd /opt/etcd; now=$(readlink current)
      [ "$now" != {version} ] || exit 0
      translate() { migrate config translate "$1/etcd.env" --from-version "$1" --target-version "$2"; }
      # On the way back, the old file stays if the present one is merely its translation.
      if ! translate {version} "$now" 2> /dev/null | cmp -s - current/etcd.env; then
        translate "$now" {version} > {version}/etcd.env
      fi
      ln -sfn {version} current
  start: [ssh, "root@{host}", systemctl start --no-block etcd]
