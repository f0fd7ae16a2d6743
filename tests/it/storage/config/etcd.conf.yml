# In the style of etcd 3.3's sample. The test fills in the words between @ signs.
name: m1
data-dir: @DATA@
heartbeat-interval: 25
election-timeout: 250
listen-client-urls: @CLIENT@
advertise-client-urls: @CLIENT@
listen-peer-urls: @PEER@
initial-advertise-peer-urls: @PEER@
initial-cluster: m1=@PEER@
discovery-fallback: 'proxy'
proxy: 'off'
proxy-failure-wait: 5000
client-transport-security:
  ca-file: @CA@
  cert-file: @CERT@
  key-file: @KEY@
peer-transport-security:
  trusted-ca-file: @CA@
  client-cert-auth: true
  cert-file: @CERT@
  key-file: @KEY@
debug: false
log-package-levels:
log-output: stderr
auto-compaction-mode: periodic
auto-compaction-retention: "1"
experimental-initial-corrupt-check: true
