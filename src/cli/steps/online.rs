//! `migrate steps --endpoints`.

use super::{Command, Outcome, Work};
use crate::client::Connection;
use crate::error::Result;
use crate::online::Store;
use crate::site::{LiveLedger, Steps};

pub async fn run(command: &Command, steps: &Steps, connection: &Connection) -> Result<Outcome> {
    let store = Store::connect(connection).await?.with_rate(command.run_args().and_then(|args| args.rate));
    let version = store.version().await?;
    let mut live = LiveLedger::read(&store).await?;
    Ok(match command.work(steps, &live.ledger, version)? {
        Work::Show(status) => Outcome::Status(status),
        Work::Rehearse(due) => {
            Outcome::Ran { dry_run: true, steps: steps.rehearse_online(&store, &live.ledger, &due).await? }
        }
        Work::Run(due) => Outcome::Ran { dry_run: false, steps: steps.run_due_online(&store, live, &due).await? },
        Work::Record(name, record) => {
            let forgotten = record.is_none();
            live.set(&store, name, record.map(|record| *record)).await?;
            Outcome::Recorded { step: name.into(), forgotten }
        }
    })
}
