# A GitLab CI job. The image has migrate, and etcd-X.Y.Z for each minor on the way in /opt/etcd/bin.
rehearse-etcd-upgrade:
  image: registry.example.com/platform/etcd-tools
  script:
    - >-
      migrate cluster rehearse --bin-dir /opt/etcd/bin --from-version 3.5 --target-version 3.7 --and-back
      --max-stall 5s --junit rehearsal.xml --work-dir rehearsal
  artifacts:
    when: always
    paths: [rehearsal/*.log]
    reports:
      junit: rehearsal.xml
