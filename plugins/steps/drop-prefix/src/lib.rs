use migrate_step::{Change, Direction, Entry, Result, Scope, Step};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct DropPrefix {
    prefix: String,
}

impl Step for DropPrefix {
    fn scope(&self, _: Direction) -> Result<Scope> {
        if self.prefix.trim_matches('/').is_empty() {
            return Err("this `prefix` would delete every key".into());
        }
        Ok(Scope::edits(&self.prefix).keys_only())
    }

    fn up(&self, _: &Entry) -> Result<Change> {
        Ok(Change::delete())
    }
}

migrate_step::export!(DropPrefix);
