# etcd.service on three hosts. Each has migrate, and etcd-X.Y.Z in /opt/etcd/bin. The unit runs /opt/etcd/bin/etcd,
# a symlink, with EnvironmentFile=/etc/etcd.env.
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
    - "root@{host}"
    - >-
      /opt/etcd/bin/etcd-{version} --version | grep -qxF 'etcd Version: {version}' &&
      migrate config translate /etc/etcd.env --from-version {from} --target-version {version} > /dev/null
  stop: [ssh, "root@{host}", systemctl stop etcd]
  repair: [ssh, "root@{host}", "DO_NOT_MOVE_BINARIES=true migrate --data-dir {data_dir:shell} --target-version {version}"]
  # Each version keeps its own environment file, so that going back restores the old one exactly.
  switch:
    - ssh
    - "root@{host}"
    - >-
      set -e; cd /etc; now=$(readlink /opt/etcd/bin/etcd); now=${now##*etcd-};
      [ -e etcd.env.$now ] || cp -p etcd.env etcd.env.$now;
      if [ -e etcd.env.{version} ]; then cp -p etcd.env.{version} etcd.env;
      else migrate config translate etcd.env --from-version $now --target-version {version} --in-place; fi;
      ln -sfn etcd-{version} /opt/etcd/bin/etcd
  start: [ssh, "root@{host}", systemctl start --no-block etcd]
