use migrate_step::kubernetes::{Object, data};
use migrate_step::{Change, Direction, Entry, Result, Scope, Step};

/// The item under which kubeadm stores the KubeletConfiguration, as YAML.
const ITEM: &str = "kubelet";

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct KubeletPaths {
    from: String,
    to: String,
    /// The API server's `--etcd-prefix`.
    etcd_prefix: Option<String>,
    /// Allows paths under `to` beforehand. Nothing tells them from the moved ones afterwards, so there is no way back.
    #[serde(default)]
    merge: bool,
}

/// Whether a character can neither end a path nor mean anything to YAML.
fn in_path(c: char) -> bool {
    c.is_alphanumeric() || "/._-+@~".contains(c)
}

/// Moves each path in `text` that is `from` or lies under it, also in a `unix://` URL.
fn move_paths(text: &str, from: &str, to: &str) -> String {
    let (from, to) = (from.trim_end_matches('/'), to.trim_end_matches('/'));
    let move_word = |word: &str| {
        let (slashes, path) = word.split_at(if word.starts_with("///") { 2 } else { 0 });
        match path.strip_prefix(from) {
            Some(rest) if rest.starts_with('/') || !rest.starts_with(in_path) => [slashes, to, rest].concat(),
            _ => word.into(),
        }
    };
    text.split_inclusive(|c| !in_path(c)).map(move_word).collect()
}

impl KubeletPaths {
    fn key(&self) -> String {
        let prefix = self.etcd_prefix.as_deref().unwrap_or("registry");
        let segments = prefix.split('/').filter(|segment| !segment.is_empty());
        segments.chain(["configmaps/kube-system/kubelet-config"]).flat_map(|segment| ["/", segment]).collect()
    }

    /// The ConfigMap and its item, unless the key only begins like that ConfigMap's.
    fn read(&self, entry: &Entry) -> Result<Option<(Object, String)>> {
        if entry.key != self.key().as_bytes() {
            return Ok(None);
        }
        let object = Object::parse(&entry.value)?;
        let text = object.text(&data(ITEM))?.ok_or(format!("the ConfigMap has no item `{ITEM}`"))?;
        Ok(Some((object, text)))
    }

    fn rewrite(&self, entry: &Entry, from: &str, to: &str) -> Result<Change> {
        let Some((mut object, text)) = self.read(entry)? else { return Ok(Change::keep()) };
        let moved = move_paths(&text, from, to);
        if moved == text {
            return Ok(Change::keep());
        }
        object.set_text(&data(ITEM), &moved)?;
        Ok(Change::replace(object.encode()))
    }
}

impl Step for KubeletPaths {
    fn scope(&self, _: Direction) -> Result<Scope> {
        for (field, path) in [("from", &self.from), ("to", &self.to)] {
            if !path.starts_with('/') || path.contains("//") || path == "/" || !path.chars().all(in_path) {
                return Err(format!(
                    "`{field}` must be an absolute path below /, of letters, digits and / . _ - + @ ~"
                ));
            }
        }
        Ok(Scope::edits(self.key()).checks(self.key()).reversible(!self.merge))
    }

    fn check(&self, direction: Direction, batch: &[Entry]) -> Result {
        for entry in batch {
            let read = self.read(entry).map_err(|reason| format!("{}: {reason}", entry.name()))?;
            if let (Some((_, text)), Direction::Up, false) = (read, direction, self.merge)
                && move_paths(&move_paths(&text, &self.from, &self.to), &self.to, &self.from) != text
            {
                return Err(format!(
                    "the ConfigMap already has a path under {}, and a rollback would move it to {}; \
                     set `merge: true` to give up the rollback",
                    self.to, self.from
                ));
            }
        }
        Ok(())
    }

    fn up(&self, entry: &Entry) -> Result<Change> {
        self.rewrite(entry, &self.from, &self.to)
    }

    fn down(&self, entry: &Entry) -> Result<Change> {
        self.rewrite(entry, &self.to, &self.from)
    }
}

migrate_step::export!(KubeletPaths);

#[test]
fn only_whole_leading_segments_are_moved() {
    for (before, after) in [
        ("a: /var/lib\nb: \"/var/lib/x\"", "a: /data\nb: \"/data/x\""),
        ("c: unix:///var/lib/x.sock", "c: unix:///data/x.sock"),
        ("[/var/lib,/var/lib/]", "[/data,/data/]"),
    ] {
        assert_eq!(move_paths(before, "/var/lib/", "/data"), after);
    }
    for untouched in ["/var/library", "/var/lib.d", "/host/var/lib", "https://host/var/lib", "https://host:1/var/lib"] {
        assert_eq!(move_paths(untouched, "/var/lib", "/data"), untouched);
    }
}
