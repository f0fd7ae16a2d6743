use migrate_step::{Change, Direction, Entry, Result, Scope, Step};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct RenamePrefix {
    from: String,
    to: String,
    /// Allows keys under `to` beforehand. Nothing tells them from the moved ones afterwards, so there is no way back.
    #[serde(default)]
    merge: bool,
}

fn rename(entry: &Entry, from: &str, to: &str) -> Change {
    Change::rename([to.as_bytes(), &entry.key[from.len()..]].concat())
}

impl Step for RenamePrefix {
    fn scope(&self, direction: Direction) -> Result<Scope> {
        if self.from.is_empty() || self.to.is_empty() || self.from == self.to {
            return Err("`from` and `to` must differ, and neither may be empty".into());
        }
        let scope = match direction {
            Direction::Up if self.merge => Scope::edits(&self.from).writes(&self.to),
            Direction::Up => Scope::edits(&self.from).writes(&self.to).checks(&self.to),
            Direction::Down => Scope::edits(&self.to).writes(&self.from),
        };
        Ok(scope.keys_only().reversible(!self.merge))
    }

    fn check(&self, _: Direction, under_to: &[Entry]) -> Result {
        let moves_too = |entry: &&Entry| self.from.starts_with(&self.to) && entry.key.starts_with(self.from.as_bytes());
        match under_to.iter().find(|entry| !moves_too(entry)) {
            None => Ok(()),
            Some(entry) => Err(format!(
                "{} is already under {}, and a rollback would move it to {}; set `merge: true` to give up the rollback",
                entry.name(),
                self.to,
                self.from
            )),
        }
    }

    fn up(&self, entry: &Entry) -> Result<Change> {
        Ok(rename(entry, &self.from, &self.to))
    }

    fn down(&self, entry: &Entry) -> Result<Change> {
        Ok(rename(entry, &self.to, &self.from))
    }
}

migrate_step::export!(RenamePrefix);
