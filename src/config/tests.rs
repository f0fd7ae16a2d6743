use super::*;
use crate::error::Kind;

fn route(from: &str, to: &str) -> Route {
    Route { from: from.parse().ok(), to: to.parse().unwrap() }
}

#[track_caller]
fn text(from: &str, to: &str, text: &str) -> String {
    let once = translate_text(text, &route(from, to), None).unwrap().output;
    assert_eq!(translate_text(&once, &route(to, to), None).unwrap().output, once, "a second run changes nothing");
    once
}

fn arguments(from: &str, to: &str, line: &str) -> Result<Translation<Vec<String>>> {
    translate_arguments(&shlex::split(line).unwrap(), &route(from, to))
}

#[test]
fn settings_take_the_targets_words() {
    #[rustfmt::skip]
    let cases = [
        ("3.5", "3.7", "etcd --name etcd --experimental-warning-apply-duration 1s", "etcd --name etcd --warning-apply-duration=1s"),
        ("3.5", "3.7", "--experimental-initial-corrupt-check --enable-v2=false --experimental-enable-lease-checkpoint=0",
            "--feature-gates=InitialCorruptCheck=true,LeaseCheckpoint=false"),
        ("3.6", "3.7", "--experimental-initial-corrupt-check --feature-gates=InitialCorruptCheck=false,CompactHashCheck=true",
            "--feature-gates=InitialCorruptCheck=false,CompactHashCheck=true"),
        ("3.6", "3.7", "--experimental-compaction-batch-limit=1 --compaction-batch-limit=2", "--compaction-batch-limit=2"),
        ("3.7", "3.6", "--feature-gates=PriorityRequest=true,CompactHashCheck=true", "--feature-gates=CompactHashCheck=true"),
        ("3.7", "3.5", "--feature-gates=InitialCorruptCheck=true --memory-mlock",
            "--experimental-initial-corrupt-check=true --experimental-memory-mlock=true"),
        ("3.5", "3.4", "--backend-bbolt-freelist-type=map --log-outputs=/log",
            "--experimental-backend-bbolt-freelist-type=map --log-outputs=/log --logger=zap"),
        ("3.3", "3.5", "-debug --log-output stdout -ca-file ca", "--log-level=debug --log-outputs=stdout --enable-v2=true --trusted-ca-file=ca"),
        ("", "3.5", "--ca-file=ca --trusted-ca-file= --debug --log-package-levels=*=ERROR", "--trusted-ca-file=ca --log-level=debug"),
        ("3.4", "3.3", "--name=a --peer-trusted-ca-file=ca", "--name=a --enable-v2=false --peer-ca-file=ca"),
        ("3.4", "3.3", "--trusted-ca-file=ca --client-cert-auth", "--trusted-ca-file=ca --client-cert-auth"),
        ("3.3", "3.2", "--auto-compaction-retention=90m", "--auto-compaction-retention=2"),
        ("3.3", "3.2", "--auto-compaction-retention=1000 --auto-compaction-mode=revision", ""),
        ("3.4", "3.6", "--logger=capnslog --proxy=off --discovery-fallback=proxy", "--logger=zap --discovery-fallback=exit"),
        ("3.6", "3.5.7", "--tls-min-version=TLS1.3 --max-concurrent-streams=9", "--max-concurrent-streams=9"),
        ("3.5", "3.6", "docker run --debug etcd:v3.6.4 --enable-v2", "docker run --debug etcd:v3.6.4"),
    ];
    for (from, to, old, new) in cases {
        assert_eq!(arguments(from, to, old).unwrap().output.join(" "), new, "{old}");
    }
}

#[test]
fn only_a_setting_that_had_an_effect_counts_as_lost() {
    let changes = arguments("3.5", "3.6", "--enable-v2 --proxy=off --nonsense=secret").unwrap().changes;
    assert_eq!(changes.iter().map(|c| c.action).collect::<Vec<_>>(), [Action::Lost, Action::Removed, Action::Kept]);
    assert!(!format!("{changes:?}").contains("secret"));
}

#[test]
fn a_translation_that_would_open_access_or_change_the_role_is_refused() {
    for (to, line) in
        [("3.2", "--peer-cert-allowed-cn=a"), ("3.6", "--proxy=on"), ("3.4", "--ca-file=a --trusted-ca-file=b")]
    {
        assert_eq!(arguments("3.3", to, line).unwrap_err().kind, Kind::Refused, "{line}");
    }
    assert_eq!(arguments("", "3.7", "--debug=$X").unwrap_err().kind, Kind::Usage);
    assert_eq!(arguments("", "3.3", "--trusted-ca-file=ca").unwrap_err().kind, Kind::Usage);
    assert_eq!(arguments("", "3.7", "--experimental-initial-corrupt-check=$X").unwrap_err().kind, Kind::Usage);
}

#[test]
fn an_environment_file_keeps_its_comments_line_ends_and_other_variables() {
    let old = "# it's ours\nETCD_ENABLE_V2=true\nexport ETCD_DEBUG=false # why\nETCD_EXPERIMENTAL_WARNING_APPLY_DURATION = \"$T\"\n\
        ETCDCTL_DEBUG=true\nETCD_OPTS=\"--proxy=off --name=a --debug\"\nETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK=True";
    let new = "# it's ours\n# why\nETCD_WARNING_APPLY_DURATION = \"$T\"\n\
        ETCDCTL_DEBUG=true\nETCD_OPTS=\"--name=a --log-level=debug\"\nETCD_FEATURE_GATES=InitialCorruptCheck=true";
    assert_eq!(text("3.4", "3.7", old), new);
    assert_eq!(text("3.4", "3.7", &format!("\u{feff}{}", old.replace('\n', "\r\n"))), new.replace('\n', "\r\n"));
}

#[test]
fn a_unit_keeps_its_continuation_lines_and_other_commands() {
    let old = "[Unit]\nDescription=etcd's store\n[Service]\nEnvironment=\"ETCD_LOG_FORMAT=json\"\n\
        ExecStartPre=/bin/check --max-learners=2\nExecStart=/usr/bin/etcd \\\n  --max-learners 1 \\\n  \
        --feature-gates=InitialCorruptCheck=true,CompactHashCheck=true \\\n  --log-format=json\nRestart=always\n";
    let new = "[Unit]\nDescription=etcd's store\n[Service]\n\
        ExecStartPre=/bin/check --max-learners=2\nExecStart=/usr/bin/etcd \\\n  \
        --experimental-initial-corrupt-check=true \\\n  --experimental-compact-hash-check-enabled=true\nRestart=always\n";
    assert_eq!(text("3.6", "3.5", old), new);
}

#[test]
fn a_configuration_file_gets_the_types_and_keys_that_the_target_reads() {
    let old = "name: é # ours\nauto-compaction-retention: 8\nlog-package-levels:\nlog-output: stderr\nproxy: 'off'\n\
        peer-transport-security:\n  ca-file: /ca\nexperimental-snapshot-catch-up-entries: 5\ndebug: true\n";
    let new = "name: é # ours\nauto-compaction-retention: \"8\"\nlog-outputs: [\"stderr\"]\n\
        peer-transport-security:\n  trusted-ca-file: /ca\nsnapshot-catchup-entries: 5\nlog-level: \"debug\"\n";
    assert_eq!(text("", "3.7", old), new);
    assert_eq!(
        text("", "3.2", "log-outputs:\n- stdout\nauto-compaction-retention: 2h\n"),
        "log-output: \"stdout\"\nauto-compaction-retention: 2\n"
    );
    assert_eq!(
        text("", "3.6", r#"{"proxy": "off", "name": "a", "enable-v2": false, "debug": false}"#),
        r#"{"name": "a"}"#
    );
}

fn pod(image: &str, rest: &str) -> String {
    format!("apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - name: etcd\n    image: {image}\n{rest}")
}

#[test]
fn a_manifest_changes_in_its_command_variables_image_and_probes() {
    let old = "    command:\n    - etcd\n    - --log-format\n    - json\n    - --feature-gates=InitialCorruptCheck=true,CompactHashCheck=true\n    \
        env:\n    - name: ETCD_MAX_LEARNERS\n      value: \"1\"\n    - name: ETCD_MEMORY_MLOCK\n      value: \"true\"\n    \
        readinessProbe: {httpGet: {path: /readyz}}\n";
    let new = "    command:\n    - etcd\n    - --experimental-initial-corrupt-check=true\n    - --experimental-compact-hash-check-enabled=true\n    \
        env:\n    - name: ETCD_EXPERIMENTAL_MEMORY_MLOCK\n      value: \"true\"\n    \
        readinessProbe: {httpGet: {path: /health}}\n";
    assert_eq!(text("", "3.5.9", &pod("host:5000/etcd:3.6.4-2@sha256:00", old)), pod("host:5000/etcd:3.5.9-0", new));
}

#[test]
fn flags_are_found_in_flow_lists_and_scripts() {
    for (old, new) in [
        ("    args: [--proxy=off, --name=a, --debug]\n", "    args: [--name=a, \"--log-level=debug\"]\n"),
        (
            "    command: [/bin/sh, -c, \"m --debug; exec /bin/etcd --debug --proxy off 1>>/log 2>&1\"]\n",
            "    command: [/bin/sh, -c, \"m --debug; exec /bin/etcd --log-level=debug 1>>/log 2>&1\"]\n",
        ),
        (
            "    command:\n    - sh\n    - -ec\n    - |\n      etcd --debug \\\n        --proxy=off\n",
            "    command:\n    - sh\n    - -ec\n    - |\n      etcd --log-level=debug\n",
        ),
        ("    args: [--name=a]\n    env: [{name: ETCD_NAME, value: b}]\n", "    args: [--name=a]\n    env: []\n"),
    ] {
        assert_eq!(text("", "3.6.4", &pod("etcd:v3.4.9", old)), pod("etcd:v3.6.4", new));
    }
}

#[test]
fn what_is_no_configuration_is_named_as_such() {
    let deep = format!("name: {}", "[".repeat(100_000));
    let huge = "#".repeat(MAX_SIZE + 1);
    for (text, cause) in [
        ("", "no etcd settings"),
        ("name: a\n  b: [", "not valid YAML"),
        ("apiVersion: v1\nkind: Service\n", "not a Pod"),
        (&pod("etcd:latest", ""), "not a version"),
        (&deep, "it is"),
        (&huge, "1 MiB"),
    ] {
        let error = translate_text(text, &route("", "3.6.4"), None).unwrap_err();
        assert!(error.kind == Kind::Usage && error.message.contains(cause), "{error}");
    }
}
